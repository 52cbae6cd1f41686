"""The decoder for cells with a fixed number of levels."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..distributions import likelihoods
from ..distributions.levels import Levels, OrderedLevels
from ..distributions.likelihoods import OrderedCategorical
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
        ordered: Whether the levels are amounts, such as grey values, for which the verbs give a mean. Otherwise they
            are codes, and the verbs give the likeliest. By default only 256 levels in rows of several axes are amounts.
    """

    def __init__(
        self,
        latent: int,
        shape: Shape,
        net: NetFactory = ResMLP,
        context: int = 0,
        levels: int = 256,
        ordered: bool | None = None,
    ):
        self.outputs = min(integer("levels", levels, 2, 2**16), 16)
        super().__init__(latent, shape, net, context)
        self.ordered = levels == 256 and len(shape) > 1 if ordered is None else bool(ordered)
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
            return (OrderedCategorical if self.ordered else likelihoods.Categorical)(logits=h + self.baseline)
        return (OrderedLevels if self.ordered else Levels)(h, self.curves, self.baseline)
