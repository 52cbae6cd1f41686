"""The numbers that stand for tokens inside the model, and how an encoder reads them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...limits import reserve

END, UNSEEN, FIRST = 0, 1, 2  #: every row closes with `END`. The tokens of training have the codes from `FIRST` on


def codes_of(x: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """The rows as integers, and which of those count: all up to the first `END`, and that too."""
    codes = x.nan_to_num(END).round().clamp(0, vocabulary - 1).long()
    ended = codes == END
    return codes, (ended.cumsum(-1) == ended.long()) & ~x.isnan()


class Embedding(nn.Module):
    """A learned vector for each token."""

    centre: Tensor

    def __init__(self, vocabulary: int, width: int = 32):
        super().__init__()
        reserve(vocabulary * width)
        self.width, self.vectors = width, nn.Parameter(torch.randn(vocabulary, width))
        self.vectors.data[UNSEEN] = 0
        self.register_buffer("centre", torch.zeros(width))

    @torch.no_grad()
    def initialize(self, x: Tensor) -> None:
        self.centre.zero_()
        self.centre.copy_(self(x).flatten(0, 1).nanmean(0))

    def misfits(self, x: Tensor) -> list[int]:
        return []

    def forward(self, x: Tensor) -> Tensor:
        codes, counted = codes_of(x, len(self.vectors))
        return F.embedding(codes, self.vectors - self.centre).where(counted[..., None], torch.nan)
