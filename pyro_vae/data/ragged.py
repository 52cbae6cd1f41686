"""Rows of unequal length.

Their first axis counts steps. A batch is as long as its longest row, and the others end in steps that are all NaN.
"""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..limits import MAX_STEPS

SLACK = 4096  #: a batch may have this many steps of padding, and one more for each real step


class Ragged:
    """An array of such rows, which a domain's `read` may give. It holds no padding.

    Args:
        steps: The steps of all rows, one after another along the first axis.
        lengths: How many each row has.
        starts: Where each begins. By default that is where the one before it ends.
    """

    def __init__(self, steps: Tensor, lengths: Tensor, starts: Tensor | None = None):
        self.steps, self.lengths = steps, lengths
        self.starts = lengths.cumsum(0) - lengths if starts is None else starts
        self.shape = (len(lengths), int(lengths.max()) if len(lengths) else 0, *steps.shape[1:])
        self.ndim, self.dtype = len(self.shape), steps.dtype

    @classmethod
    def of(cls, rows: Tensor | Sequence[Tensor]) -> Self:
        """From a list of rows, or from a tensor, in which all have one length."""
        if isinstance(rows, Tensor):
            return cls(rows.flatten(0, 1), torch.full((len(rows),), rows.shape[1]))
        return cls(torch.cat(list(rows)), torch.tensor([len(row) for row in rows]))

    def padded(self, index: Tensor | None = None) -> Tensor:
        """Some or all rows as a batch."""
        starts, lengths = (self.starts, self.lengths) if index is None else (self.starts[index], self.lengths[index])
        places = torch.arange(max(1, int(lengths.max())) if len(lengths) else 1)
        present = (places < lengths[:, None]).to(self.steps.device)
        x = self.steps.new_full((*present.shape, *self.steps.shape[1:]), torch.nan)
        x[present] = self.steps[(starts[:, None] + places).to(present.device)[present]]
        return x

    def groups(self, index: Tensor, rows: int, steps: int) -> Iterator[Tensor]:
        """`index` in batches of at most so many rows and steps. A long row never pads many short ones."""
        lengths, start = self.lengths[index].numpy(), 0
        while start < len(lengths):
            following = lengths[start : start + rows]
            padded = np.maximum.accumulate(following) * np.arange(1, len(following) + 1)
            fitting = np.flatnonzero(padded <= np.minimum(steps, 2 * following.cumsum() + SLACK))
            stop = start + 1 + int(fitting.max(initial=0))
            yield index[start:stop]
            start = stop


def refuse_long_rows(lengths: Tensor, cure: str) -> None:
    if len(lengths) and lengths.max() > MAX_STEPS:
        raise ValueError(
            f"row {int(lengths.argmax())} has the length {int(lengths.max()):,}, and the limit is {MAX_STEPS:,}: {cure}"
        )


def resized(x: Tensor, steps: int) -> Tensor:
    """A batch that is cut or padded to this many steps."""
    return x if x.shape[1] == steps else F.pad(x, (0, 0) * (x.ndim - 2) + (0, steps - x.shape[1]), value=torch.nan)


def before_the_end(holes: Tensor) -> Tensor:
    """From a batch's holes: which steps of each row come no later than its last value."""
    has_value = ~holes.reshape(*holes.shape[:2], -1).all(2)
    return has_value.flip(1).cumsum(1).flip(1) > 0
