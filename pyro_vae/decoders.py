"""Decoders p(x|z): `decoder(latent, shape)` builds a module that maps latents to a distribution."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from . import likelihoods
from .coder import Coder, NetFactory, Shape
from .distributions import bound
from .limits import integer, number, reserve
from .nets import ResMLP
from .registry import register_decoder
from .scaling import Scaler


class Decoder(Coder):
    """Independent cells, each with `outputs` numbers from the network.

    A subclass supplies `cells`, their distribution, and `start`, the `baseline` that makes an untrained
    decoder match the data's marginals.
    """

    baseline: Tensor
    outputs = 1

    def __init__(self, latent: int, shape: Shape, net: NetFactory = ResMLP, context: int = 0):
        grid = (1, *shape) if len(shape) == 2 else shape
        reserve(math.prod(shape))
        super().__init__(net, (latent,), (self.outputs * grid[0], *grid[1:]), context)
        self.shape, self.axes = shape, len(grid)
        self.register_buffer("baseline", torch.zeros(shape))

    @torch.no_grad()
    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        super().initialize(x, y)
        self.baseline.copy_(self.start(x))

    def forward(self, z: Tensor, y: Tensor | None = None) -> Distribution:
        h = self.run(z, y)
        outputs = () if self.outputs == 1 else (self.outputs,)
        return self.cells(h.reshape(*h.shape[: -self.axes], *outputs, *self.shape)).to_event(len(self.shape))

    def start(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def cells(self, h: Tensor) -> Any:
        raise NotImplementedError


def _mean(x: Tensor) -> Tensor:
    """Each cell's mean, with half a count added so that a cell that is always 0 or 1 is not certain."""
    return (x.double().nansum(0) + 0.5) / ((~x.isnan()).sum(0) + 1)


@register_decoder("bernoulli")
class Bernoulli(Decoder):
    """Cells that are 0 or 1."""

    def start(self, x: Tensor) -> Tensor:
        return _mean(x).logit()

    def cells(self, h: Tensor) -> Any:
        return likelihoods.Bernoulli(logits=h + self.baseline)


@register_decoder("continuous_bernoulli")
class ContinuousBernoulli(Bernoulli):
    """Cells from 0 to 1, such as grey pixels (Loaiza-Ganem and Cunningham, 2019)."""

    def cells(self, h: Tensor) -> Any:
        # With the natural parameter 2·sinh(a), the mean is close to sigmoid(a), so the network works on
        # the scale of ordinary logits. The bound lets a cell be no sharper than a 256-level pixel.
        grown = bound(h + self.baseline, 5.5).exp()
        return likelihoods.ContinuousBernoulli(logits=grown - 1 / grown)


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
        return likelihoods.ScaledNormal(loc + self.baseline, scale, self.scaler)


@register_decoder("categorical")
class Categorical(Decoder):
    """Integer cells from 0 to `levels` − 1.

    Above 16 levels, a cell's logits mix 16 learned curves over the levels, which start as cosines. That
    keeps the network small, and lets neighbouring levels learn from each other.

    Args:
        levels: The number of values that a cell can take.
    """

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
        return likelihoods.Categorical(logits=(h if self.curves is None else h @ self.curves) + self.baseline)


@register_decoder("poisson")
class Poisson(Decoder):
    """Counts. A row's total is explained by z alone, like everything else about it."""

    def start(self, x: Tensor) -> Tensor:
        return _mean(x).log()

    def log_mean(self, h: Tensor) -> Tensor:
        return bound(h, 15) + self.baseline

    def cells(self, h: Tensor) -> Any:
        return likelihoods.Poisson(self.log_mean(h).exp())


@register_decoder("negative_binomial")
class NegativeBinomial(Poisson):
    """Overdispersed counts, with variance m + m²/r for a mean m and a learned r for each column."""

    def __init__(self, latent: int, shape: Shape, net: NetFactory = ResMLP, context: int = 0):
        super().__init__(latent, shape, net, context)
        self.dispersion = nn.Parameter(torch.zeros(shape))

    def cells(self, h: Tensor) -> Any:
        log_total = bound(1 + 4 * self.dispersion, 12)  # the factor lets it cross its range in a short run
        return likelihoods.NegativeBinomial(log_total.exp(), logits=self.log_mean(h) - log_total)
