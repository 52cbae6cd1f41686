"""Networks for rows that have steps. They take any number of those, along the last axis but one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..limits import MAX_LAYERS, integer, number, reserve
from ..registry import register_net
from ..runtime import uses_bf16
from .base import Net, Shape, dropped
from .dense import Linear

CLOCK = 32  #: how many numbers tell a step's place


def clock(like: Tensor) -> Tensor:
    """Waves that tell each step's place in its row, with periods from 4 to 500 steps."""
    places = torch.arange(like.shape[-2], device=like.device)[:, None]
    angles = places * (1.6 * 0.724 ** torch.arange(CLOCK // 2, device=like.device))
    return torch.cat([angles.cos(), angles.sin()], -1).to(like.dtype).expand(*like.shape[:-1], -1)


@register_net("steps")
class Steps(Net):
    """Residual convolutions along a row's steps, for an encoder. The steps that are NaN lie past its end.

    It gives a result for each step if `out_shape` has two axes, and otherwise one for the row, from their mean.

    Args:
        width: The channels of each step.
        blocks: The number of blocks. Each looks twice as far to both sides as the one before.
        dropout: The chance that `fit` drops a unit inside a block.
    """

    def __init__(self, in_shape: Shape, out_shape: Shape, width: int = 64, blocks: int = 2, dropout: float = 0.0):
        super().__init__(in_shape, out_shape)
        if len(in_shape) != 2 or in_shape[0] != 1:
            raise ValueError("net='steps' is for the encoder of series and tokens, which VAE.from_data builds")
        self.dropout, self.pools = number("dropout", dropout, zero=True), len(out_shape) == 1
        self.first = Linear(self.inputs + CLOCK * self.pools, integer("width", width))
        self.blocks = nn.ModuleList(
            nn.ModuleList([Linear(3 * width, width), Linear(width, width)])
            for _ in range(integer("blocks", blocks, 0, MAX_LAYERS))
        )
        self.last: nn.Module
        if self.pools:
            self.last = nn.Sequential(Linear(2 * width + 1, 2 * width), nn.SiLU(), Linear(2 * width, self.outputs))
            self.direct = Linear(self.inputs, self.outputs)
        else:
            # A step's values, which are half of its inputs, start as its first latents.
            self.last, self.kept = Linear(width, self.outputs), self.inputs // 2 * (self.inputs <= self.outputs)
            for weight in self.last.parameters() if self.kept else ():
                nn.init.zeros_(weight)
            self.last.bias.data[self.kept : 2 * self.kept] = -2  # their log-scales, which leaves little noise

    def forward(self, x: Tensor) -> Tensor:
        present = ~x[..., :1].isnan()
        x = x.nan_to_num(0)
        h = torch.cat([x, clock(x)], -1) if self.pools else x / (1 + x.square() / 16).sqrt()
        h = self.first(h.bfloat16() if uses_bf16.get() else h) * present
        block: Any
        for k, block in enumerate(self.blocks):
            normed, reach = F.layer_norm(h, h.shape[-1:]) if self.pools else h, min(2**k, h.shape[-2])
            around = torch.cat([F.pad(normed, (0, 0, shift, -shift)) for shift in (reach, 0, -reach)], -1)
            h = h + block[1](dropped(F.silu(block[0](around)), self.dropout, self)) * present
        if not self.pools:
            return self.last(h).to(x.dtype) + F.pad(x[..., : self.kept], (0, self.outputs - self.kept))
        count = present.sum(-2).clamp(min=1).to(x.dtype)
        mean, peak = h.to(x.dtype).sum(-2) / count, h.masked_fill(~present, -4).amax(-2).clamp(min=-4)
        pooled = self.last(torch.cat([2 * mean, peak / 2, count.log() - 3], -1).to(h.dtype)).to(x.dtype)
        # A mean of many steps varies little between rows, and is slow to learn from. This sum keeps a step's spread.
        return pooled + self.direct((x.sum(-2) / count.sqrt()).asinh())


class LSTM(nn.LSTM):
    """An LSTM that takes any leading axes, and computes in its input's dtype."""

    def __init__(self, inputs: int, width: int, layers: int = 1):
        reserve(4 * integer("width", width) * (inputs + (2 * integer("layers", layers, 1, 100) - 1) * width))
        super().__init__(inputs, width, layers, batch_first=True)

    def forward(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:  # type: ignore[override]
        rows = x.reshape(-1, *x.shape[-2:])
        rows = rows.to(next(self.parameters()).dtype) if x.is_cuda else rows  # cuDNN needs the weights where they lie
        state = state or [rows.new_zeros(self.num_layers, len(rows), self.hidden_size)] * 2
        weights = [weight.to(rows.dtype) for weight in self.parameters()]
        # cuDNN gives gradients only after a pass that it was told is for training.
        learns = torch.is_grad_enabled()
        h, *state = torch.lstm(
            rows, [s.to(rows) for s in state], weights, True, self.num_layers, 0, learns, False, True
        )
        return h.reshape(*x.shape[:-1], -1).to(x.dtype), state
