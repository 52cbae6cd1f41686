"""The decoder for cells with a fixed number of levels."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..distributions import likelihoods
from ..distributions.levels import Levels
from ..limits import integer, reserve
from ..nets import ResMLP
from ..parts.network import NetFactory, Shape
from ..registry import register_decoder
from .base import Decoder


@register_decoder("categorical")
class Categorical(Decoder):
    """Integer cells from 0 to `levels` − 1.

    Above 16 levels, a cell's logits mix 16 learned curves over the levels, which start as cosines. That
    keeps the network small, and lets neighbouring levels learn from each other.

    Args:
        levels: The number of values that a cell can take.
    """

    capturable = True

    def __init__(self, latent: int, shape: Shape, net: NetFactory = ResMLP, context: int = 0, levels: int = 256):
        self.outputs = min(integer("levels", levels, 2, 2**16), 16)
        super().__init__(latent, shape, net, context)
        groups = shape if len(shape) == 1 else (1,)  # a table's columns differ; pixels share their levels
        reserve(levels * math.prod(groups))
        self.baseline = torch.zeros(*groups, levels)
        angles = torch.arange(1, 17)[:, None] * (torch.arange(levels) + 0.5) * math.pi / levels
        self.curves = nn.Parameter(angles.cos()) if levels > 16 else None

    def start(self, x: Tensor) -> Tensor:
        values = x.reshape(-1, len(self.baseline)).T
        counts = torch.full_like(self.baseline, 0.5)
        return counts.scatter_add(1, values.nan_to_num(0).long(), (~values.isnan()).to(counts.dtype)).log()

    def cells(self, h: Tensor) -> Any:
        h = h.movedim(h.ndim - 1 - len(self.shape), h.ndim - 1)
        if self.curves is None:
            return likelihoods.Categorical(logits=h + self.baseline)
        return Levels(h, self.curves, self.baseline)
