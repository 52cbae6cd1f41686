"""Which batches have no kind of cell in common."""

import torch
from torch import Tensor

CELLS, LEAST = 300, 20  #: the most cells of a batch that are compared, and the fewest
BATCHES = 64  #: with more, too few cells of each are at hand


def apart(x: Tensor, y: Tensor) -> Tensor:
    """For each pair of the columns of `y`, whether they flag two such batches of the counts `x`.

    Technical effects move a batch as a whole, and its cells still differ along the same directions as the other's. So
    two batches are apart if one is far from all cells of the other, and hardly varies where the other does.
    """
    found = torch.zeros(y.shape[1], y.shape[1], dtype=torch.bool)
    flags = [k for k, column in enumerate(y.T) if ((column == 0) | (column == 1)).all() and column.sum() >= LEAST]
    if not 2 <= len(flags) <= BATCHES:
        return found
    totals = x.sum(1, keepdim=True).clamp(min=1)
    logs = (x * (totals.median() / totals)).log1p()
    with torch.random.fork_rng([]):
        places = (logs - logs.mean(0)) @ torch.pca_lowrank(logs, min(20, *logs.shape))[2]
    cells = {k: places[y[:, k] == 1][:CELLS] for k in flags}
    for k, own in cells.items():
        axes = torch.linalg.svd(own - own.mean(0), full_matrices=False)[2][:3].T
        usual = torch.cdist(own, own).kthvalue(2).values.median()
        for other, theirs in cells.items():
            is_far = torch.cdist(theirs, own).amin(1).median() > 1.5 * usual
            found[k, other] = is_far and (theirs @ axes).var(0).sum() < 0.15 * (own @ axes).var(0).sum()
    return found | found.T
