"""The principal components of a table's rows, which z learns to hold.

The likelihood alone would leave to the chain most of what the columns share, and an embedding would then say little.
"""

import torch
from torch import Tensor, nn

from ....distributions import bound
from ....limits import reserve
from .facts import Cells, Columns
from .measuring import SPIKES

ROWS = 4096  #: how many are measured
REACH = 2.5  #: in standard deviations


class Components(nn.Module):
    """One for each latent, from the numbers' normal scores and the levels' flags. Before any rows it has none."""

    centre: Tensor
    axes: Tensor

    def __init__(self, columns: int, latent: int, pull: float):
        super().__init__()
        self.pull = pull
        reserve(columns * SPIKES * latent)
        self.register_buffer("centre", torch.zeros(columns, SPIKES))
        self.register_buffer("axes", torch.zeros(columns * SPIKES, latent))

    def initialize(self, table: Columns, x: Tensor) -> None:
        cells = table.read(x[:: len(x) // ROWS + 1], torch.float64)
        features, present = _features(table, cells), cells.present[..., None]
        self.centre.copy_((features * present).sum(0) / present.sum(0).clamp(min=1))
        features = ((features - self.centre) * present).flatten(1).cpu()
        spreads = features.square().mean(0).sqrt()
        varying = (spreads > 0.01).nonzero()[:, 0]
        spreads = spreads[varying, None].clamp(min=0.2)  # or a rare level would count as much as a whole column
        scaled = features[:, varying] / spreads.T
        variances, axes = (found.flip(-1) for found in torch.linalg.eigh(scaled.T @ scaled / len(scaled)))
        count = min(self.axes.shape[1], int((variances > 0.01).sum()))
        self.axes.zero_()[varying, :count] = (axes[:, :count] / spreads / variances[:count].sqrt()).to(self.axes)

    def loss(self, table: Columns, cells: Cells, z: Tensor) -> Tensor:
        """For each row."""
        found = ((_features(table, cells) - self.centre) * cells.present[..., None]).flatten(-2) @ self.axes
        found = bound(found, REACH)  # a prior would miss a rare kind of row that lay far out, and seldom draw it
        return self.pull * ((z - found) * self.axes.any(0)).square().sum(-1)


def _features(table: Columns, cells: Cells) -> Tensor:
    score = nn.functional.pad(table.scores(cells)[..., None], (0, SPIKES - 1))
    return torch.where(table.facts().levels[:, None] > 0, cells.spike.to(score.dtype), score)
