"""Networks of linear layers."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..limits import MAX_LAYERS, integer, number, reserve, sizes
from ..registry import register_net
from .base import Net, Shape, dropped


class Linear(nn.Linear):
    """A linear layer that computes in its input's dtype."""

    def __init__(self, inputs: int, outputs: int):
        reserve(inputs * outputs)
        super().__init__(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))


def _width(shape: Shape) -> int:
    return 64 if math.prod(shape) <= 32 else 128 if math.prod(shape) <= 256 else 256


@register_net("mlp")
class MLP(Net):
    """Linear layers with ReLU between them.

    Args:
        hidden: The width of each hidden layer. With none, the network is linear.
    """

    def __init__(self, in_shape: Shape, out_shape: Shape, hidden: Sequence[int] = (512, 512)):
        super().__init__(in_shape, out_shape)
        widths = (self.inputs, *sizes("hidden", hidden), self.outputs)
        layers = [layer for pair in pairwise(widths) for layer in (Linear(*pair), nn.ReLU())]
        self.layers = nn.Sequential(*layers[:-1])

    @staticmethod
    def defaults(shape: Shape) -> dict[str, Any]:
        return {"hidden": (2 * _width(shape),) * 2}


class GatedBlock(nn.Module):
    """h + W(silu(a) · b), where a and b are linear in the normalised h (SwiGLU; Shazeer, 2020)."""

    def __init__(self, width: int, inner: int, dropout: float):
        super().__init__()
        self.dropout = number("dropout", dropout, zero=True)
        self.gate, self.value, self.out = Linear(width, inner), Linear(width, inner), Linear(inner, width)

    def forward(self, h: Tensor) -> Tensor:
        normed = F.layer_norm(h, (self.gate.in_features,))
        inner = F.silu(self.gate(normed)) * self.value(normed)
        return h + self.out(dropped(inner, self.dropout, self))


@register_net("resmlp")
class ResMLP(Net):
    """Gated residual blocks between two linear layers.

    Args:
        width: The width of the residual stream.
        blocks: The number of blocks.
        expansion: How many times wider a block is inside.
        dropout: The chance that `fit` drops a unit inside a block.
    """

    def __init__(
        self,
        in_shape: Shape,
        out_shape: Shape,
        width: int = 256,
        blocks: int = 2,
        expansion: int = 1,
        dropout: float = 0.0,
    ):
        super().__init__(in_shape, out_shape)
        width = integer("width", width)
        inner = width * integer("expansion", expansion)
        self.layers = nn.Sequential(
            Linear(self.inputs, width),
            *(GatedBlock(width, inner, dropout) for _ in range(integer("blocks", blocks, 0, MAX_LAYERS))),
            # Many inputs let the stream grow large, and then one step can throw an encoder's scale far off.
            nn.LayerNorm(width, elementwise_affine=False) if self.inputs > min(width, 512) else nn.Identity(),
            Linear(width, self.outputs),
        )

    @staticmethod
    def defaults(shape: Shape) -> dict[str, Any]:
        # Tables seldom have many rows, and on a few hundred dropout gains nats.
        return {"width": _width(shape)} | ({"blocks": 1, "dropout": 0.3} if len(shape) == 1 else {})
