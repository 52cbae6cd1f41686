"""The network in which each column hears from z and from the cells that it may see."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....limits import reserve
from ....nets import Net
from ....nets.base import dropped
from ....nets.dense import Linear
from ....runtime import uses_bf16
from .facts import EVERY, FEATURES, Cells
from .measuring import SPIKES


class Chain(Net):
    """Each cell sends a vector. A column adds up those that it sees, and a small network of its own reads the sum.

    A sum has no order, so any column can be predicted from any others (Uria, Murray and Larochelle, 2014).
    """

    def __init__(self, levels: tuple[int, ...], outputs: int, width: int, blocks: int, dropout: float):
        super().__init__((len(levels), width), (len(levels), outputs))
        count, self.dropout = len(levels), dropout
        reserve(count * width * (FEATURES + outputs + 2 + blocks * width), blocks)
        self.send = nn.Parameter(torch.randn(count, FEATURES, width) / math.sqrt(4 * count))
        self.ask = nn.Parameter(torch.randn(count, width) / 2)
        self.blocks = nn.ParameterList(torch.randn(count, width, width) / math.sqrt(4 * width) for _ in range(blocks))
        self.answer = nn.Parameter(torch.zeros(count, width, outputs))
        # A column with more levels than spikes has a vector for each, and one more for a level that is new.
        self.large = {j: size for j, size in enumerate(levels) if size > SPIKES}
        reserve(width * sum(self.large.values()))
        self.senders = nn.ParameterDict(
            {str(j): torch.randn(size + 1, width) / math.sqrt(4 * count) for j, size in self.large.items()}
        )
        self.choosers = nn.ModuleDict({str(j): Linear(width, size) for j, size in self.large.items()})

    def large_among(self, columns: slice) -> list[tuple[int, str]]:
        """For each column with many levels: its place among these columns, and its key."""
        among = range(self.in_shape[0])[columns]
        return [(among.index(j), str(j)) for j in self.large if j in among]

    def messages(self, features: Tensor, cells: Cells, columns: slice = EVERY) -> Tensor:
        """What each cell sends."""
        dtype = torch.bfloat16 if uses_bf16.get() else features.dtype
        sent = _by_row(_per_column(_by_column(features.to(dtype)), _of(self.send, columns)), features)
        if large := self.large_among(columns):
            places = [place for place, _ in large]
            vectors = [
                F.embedding(cells.value[..., place].clamp(0, len(self.senders[key]) - 1).long(), self.senders[key])
                * cells.present[..., place, None]
                for place, key in large
            ]
            where = torch.stack([torch.full((), place, device=sent.device) for place in places])
            sent = sent.index_add(-2, where, torch.stack(vectors, -2).to(dtype))
        return sent

    def forward(self, heard: Tensor, columns: slice = EVERY) -> tuple[Tensor, dict[int, Tensor]]:  # type: ignore[override]
        """Each column's outputs from the sum that it heard, and by its place the logits of one with many levels."""
        h = _by_column(heard) + _of(self.ask, columns)[:, None].to(heard.dtype)
        for block in self.blocks:
            h = _per_column(F.silu(h), _of(block, columns)).add_(h)
        h = F.silu(h)
        h = dropped(h, self.dropout, self) if self.dropout else h
        dtype = self.answer.dtype
        logits = {
            place: self.choosers[key](h[place]).to(dtype).reshape(*heard.shape[:-2], -1)
            for place, key in self.large_among(columns)
        }
        return _by_row(_per_column(h, _of(self.answer, columns)), heard).to(dtype), logits


def _of(weights: Tensor, columns: slice) -> Tensor:
    return weights if columns == EVERY else weights[columns]  # a slice would cost its gradient a copy


def _per_column(x: Tensor, weights: Tensor) -> Tensor:
    """Each column's vectors times that column's matrix."""
    weights = weights.to(x.dtype)
    return F.linear(x, weights[0].T) if len(weights) == 1 else torch.bmm(x, weights)


def _by_column(x: Tensor) -> Tensor:
    """Vectors of the shape `(..., columns, width)` as `(columns, rows, width)`."""
    return _Swap.apply(x.reshape(-1, *x.shape[-2:]))


def _by_row(x: Tensor, like: Tensor) -> Tensor:
    return _Swap.apply(x).reshape(*like.shape[:-1], -1)


class _Swap(torch.autograd.Function):
    """Swaps the first two axes in memory, for the gradient too. `bmm` would make a far slower copy of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.transpose(0, 1).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.transpose(0, 1).contiguous()
