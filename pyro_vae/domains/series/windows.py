"""Long series as rows of one length, and back."""

import torch
from torch import Tensor

from ...data import Ragged


class Windows(Ragged):
    """Series, cut one after another into rows of `size` steps. The last of each may be shorter."""

    def __init__(self, series: Ragged, size: int):
        counts = -(-series.lengths // size)
        self.owners = torch.repeat_interleave(counts)
        offsets = size * (torch.arange(len(self.owners)) - (counts.cumsum(0) - counts)[self.owners])
        lengths = (series.lengths[self.owners] - offsets).clamp(max=size)
        super().__init__(series.steps, lengths, series.starts[self.owners] + offsets)

    def overlapping(self, index: Tensor, most: int) -> Ragged:
        """The rows at `index`, and others that lie across two neighbours among them, up to `most` in all."""
        first, second = index[:-1], index[1:]
        room = self.lengths[second] * ((second == first + 1) & (self.owners[first] == self.owners[second]))
        room = room.clamp(max=self.shape[1] - 1)
        pairs = torch.repeat_interleave(room)
        starts = self.starts[first][pairs] + 1 + torch.arange(len(pairs)) - (room.cumsum(0) - room)[pairs]
        starts = starts[torch.randperm(len(starts), generator=torch.Generator().manual_seed(0))[: most - len(index)]]
        lengths = torch.cat([self.lengths[index], torch.full_like(starts, self.shape[1])])
        return Ragged(self.steps, lengths, torch.cat([self.starts[index], starts]))


def regrouped(rows: list[Tensor], lengths: list[int]) -> list[Tensor]:
    """The model's rows, which may be padded or be windows, as series of these lengths."""
    series, remaining = [], iter(rows)
    for length in lengths:
        pieces = []
        while length:
            pieces.append(next(remaining)[:length])
            length -= len(pieces[-1])
        series.append(torch.cat(pieces))
    return series
