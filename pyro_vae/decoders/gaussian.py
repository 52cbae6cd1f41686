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
from ..parts.scaling import Scaler, soften
from ..registry import register_decoder
from .base import Decoder


@register_decoder("gaussian")
class Gaussian(Decoder):
    """Real cells in any units, each with a mean and a scale that depend on z.

    A column that is constant in the training rows does not depend on z, and is drawn as that constant.

    Args:
        floor: The smallest scale, as a fraction of the column's spread. A column whose values lie on a
            grid, such as a flag, also keeps at least the spread of rounding to that grid.
    """

    outputs = 2
    constant: Tensor

    def __init__(self, latent: int, shape: Shape, net: NetFactory = ResMLP, context: int = 0, floor: float = 0.01):
        super().__init__(latent, shape, net, context)
        self.floor = number("floor", floor)
        self.scaler = Scaler(shape)
        self.log_scale = nn.Parameter(torch.zeros(shape))
        self.register_buffer("constant", torch.zeros_like(self.scaler.center, dtype=torch.bool))
        self.has_constants = False  # known in Python, so that other models skip their arithmetic

    def start(self, x: Tensor) -> Tensor:
        self.constant.copy_(self.scaler.initialize(x, constant_scale=1e-3))
        self.has_constants = bool(self.constant.any())
        u = self.scaler(x).double()
        mean = u.nanmedian(0).values.nan_to_num(0)
        self.log_scale.copy_((u - mean).square().nanmean(0).nan_to_num(1).clamp(min=0.01).log() / 2)
        return mean

    def misfits(self, x: Tensor) -> list[int]:
        return self.scaler.misfits(x, strict=self.constant)

    def cells(self, h: Tensor) -> Any:
        loc, log_scale = h.unbind(-1 - len(self.shape))
        floor = (self.scaler.step / math.sqrt(12)).clamp(min=self.floor)
        loc, scale = loc + self.baseline, floor + (self.log_scale + bound(log_scale, 12)).exp()
        if not self.has_constants:
            return ScaledNormal(loc, scale, self.scaler)
        scale = scale.masked_fill(self.constant, 1 / math.sqrt(12))
        return ScaledNormal(loc.masked_fill(self.constant, 0), scale, self.scaler, self.constant)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        if prefix + "log_scale" in state:  # format 1 treated constant columns like any other
            state.setdefault(prefix + "constant", torch.zeros_like(self.constant))
        super()._load_from_state_dict(state, prefix, *arguments)
        self.has_constants = bool(self.constant.any())


class ScaledNormal(dist.TorchDistribution):
    """A normal in the data's own units, whose `loc` and `scale` are given in those of `scaler`.

    In the `constant` columns the spread stands only for rounding, so draws leave it out. Their tails are heavy,
    with a negligible mass, so that another value there is very unlikely but does not swamp a mean over rows.
    """

    arg_constraints: dict = {}  # noqa: RUF012
    support = constraints.real
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, scaler: Scaler, constant: Tensor | None = None):
        self.scaled, self.scaler, self.constant = dist.Normal(loc, scale), scaler, constant
        super().__init__(self.scaled.batch_shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> ScaledNormal:  # type: ignore[override]
        return ScaledNormal(self.scaled.loc.expand(batch_shape), self.scaled.scale, self.scaler, self.constant)

    def log_prob(self, value: Tensor) -> Tensor:
        u = self.scaler(value).clamp(-1e12, 1e12)  # so that its square is finite
        if self.constant is not None:
            u = torch.where(self.constant, soften(4 * u) / 4, u)
        return self.scaled.log_prob(u) - self.scaler.scale.log()

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        u = self.scaled.rsample(Size(sample_shape))
        return self.scaler.restore(u if self.constant is None else u.masked_fill(self.constant, 0))

    @property
    def mean(self) -> Tensor:
        return self.scaler.restore(self.scaled.loc)

    @property
    def stddev(self) -> Tensor:
        return self.scaled.scale * self.scaler.scale

    @property
    def variance(self) -> Tensor:
        return self.stddev.square()
