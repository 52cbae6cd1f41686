"""The decoder for real cells."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Size, Tensor, nn
from torch.distributions import constraints

from ..distributions import bound
from ..limits import number
from ..nets import ResMLP
from ..parts.network import NetFactory, Shape
from ..parts.scaling import Scaler
from ..registry import register_decoder
from .base import Decoder


@register_decoder("gaussian")
class Gaussian(Decoder):
    """Real cells in any units, each with a mean and a scale that depend on z.

    Args:
        floor: The smallest scale, as a fraction of the column's spread. A column whose values lie on a
            grid, such as a flag, also keeps at least the spread of rounding to that grid.
    """

    outputs = 2

    def __init__(self, latent: int, shape: Shape, net: NetFactory = ResMLP, context: int = 0, floor: float = 0.01):
        super().__init__(latent, shape, net, context)
        self.floor = number("floor", floor)
        self.scaler = Scaler(shape)
        self.log_scale = nn.Parameter(torch.zeros(shape))

    def start(self, x: Tensor) -> Tensor:
        self.scaler.initialize(x)
        u = self.scaler(x).double()
        mean = u.nanmedian(0).values.nan_to_num(0)
        self.log_scale.copy_((u - mean).square().nanmean(0).nan_to_num(1).clamp(min=0.01).log() / 2)
        return mean

    def cells(self, h: Tensor) -> Any:
        loc, log_scale = h.unbind(-1 - len(self.shape))
        floor = (self.scaler.step / math.sqrt(12)).clamp(min=self.floor)
        scale = floor + (self.log_scale + bound(log_scale, 12)).exp()
        return ScaledNormal(loc + self.baseline, scale, self.scaler)


class ScaledNormal(dist.TorchDistribution):
    """A normal in the data's own units, whose `loc` and `scale` are given in those of `scaler`."""

    arg_constraints: dict = {}  # noqa: RUF012
    support = constraints.real
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, scaler: Scaler):
        self.scaled, self.scaler = dist.Normal(loc, scale), scaler
        super().__init__(self.scaled.batch_shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "ScaledNormal":
        return ScaledNormal(self.scaled.loc.expand(batch_shape), self.scaled.scale, self.scaler)

    def log_prob(self, value: Tensor) -> Tensor:
        u = self.scaler(value).clamp(-1e12, 1e12)  # so that its square is finite
        return self.scaled.log_prob(u) - self.scaler.scale.log()

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.scaler.restore(self.scaled.rsample(Size(sample_shape)))

    @property
    def mean(self) -> Tensor:
        return self.scaler.restore(self.scaled.loc)

    @property
    def stddev(self) -> Tensor:
        return self.scaled.scale * self.scaler.scale

    @property
    def variance(self) -> Tensor:
        return self.stddev.square()
