"""The adapter that takes any torch or Zuko distribution into Pyro, and helpers that suit them all."""

from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from pyro.contrib.zuko import ZukoToPyro
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Size, Tensor
from torch.distributions import Distribution, Independent, TransformedDistribution, constraints, transform_to
from zuko.distributions import NormalizingFlow


class Adapter(ZukoToPyro):
    """`ZukoToPyro` with what `Predictive`, `NUTS` and the autoguides also need.

    Args:
        dist: Any torch distribution. It need not implement `expand`.
        remember: Score a flow's draw while making it. A posterior needs that, since its inverse is slow.
            A prior must not: the remembered density has no gradient with respect to the draw.
        leading: Batch axes added on the left, as by a plate.
    """

    def __init__(self, dist: Distribution, remember: bool = False, leading: tuple[int, ...] = ()):
        super().__init__(dist)
        self.remember, self.leading = remember, Size(leading)

    @property
    def batch_shape(self) -> Size:
        return Size((*self.leading, *self.dist.batch_shape))

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(support(self.dist), len(self.event_shape))

    def __call__(self, shape: Any = ()) -> Tensor:
        return self.rsample(shape) if self.has_rsample else self.sample(shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.dist.sample(Size((*sample_shape, *self.leading)))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        shape = Size((*sample_shape, *self.leading))
        return super().__call__(shape) if self.remember else self.dist.rsample(shape)

    def log_prob(self, x: Tensor) -> Tensor:
        log_prob = super().log_prob(x)
        return log_prob.expand(torch.broadcast_shapes(log_prob.shape, self.batch_shape))

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Adapter":
        shape = Size(batch_shape)
        split = len(shape) - len(self.dist.batch_shape)
        if shape[split:] == self.dist.batch_shape:
            return Adapter(self.dist, self.remember, shape[:split])
        return Adapter(self.dist.expand(shape), self.remember)

    def __repr__(self) -> str:
        return f"Adapter({self.dist})"


def to_pyro(distribution: Distribution, remember: bool = False) -> Any:
    """The distribution in a form that `pyro.sample` takes."""
    if isinstance(distribution, TorchDistributionMixin):
        return distribution
    return Adapter(distribution, remember)


def _base(distribution: Distribution) -> Distribution:
    """The distribution inside any wrappers."""
    while isinstance(distribution, (Independent, dist.MaskedDistribution, Adapter)):
        distribution = distribution.dist if isinstance(distribution, Adapter) else distribution.base_dist
    return distribution


def is_flow(distribution: Distribution) -> bool:
    """Whether it can score its own draws cheaply, but other points perhaps slowly or not at all."""
    base = _base(distribution)
    return isinstance(base, TransformedDistribution) or hasattr(base, "rsample_and_log_prob")


def support(distribution: Distribution) -> constraints.Constraint:
    """The values that one cell may take. Zuko's distributions do not say, and are taken to be real."""
    try:
        constraint: Any = distribution.support
    except NotImplementedError:
        return constraints.real
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    return constraints.real if constraint is None or constraint.event_dim else constraint


def mean(distribution: Distribution, draws: int = 64) -> Tensor:
    """The mean or, for a distribution that has no formula for it, an average of draws."""
    base = _base(distribution)
    if isinstance(base, torch.distributions.Categorical):  # torch gives NaN
        return base.probs @ torch.arange(base.probs.shape[-1]).to(base.probs)
    try:
        return base.mean
    except NotImplementedError:
        return base.sample(Size([draws])).mean(0)


def from_normal(distribution: Distribution) -> Callable[[Tensor], Tensor] | None:
    """The map from standard normal noise to draws, for a diagonal normal or a Zuko flow over one."""
    base = _base(distribution)
    if isinstance(base, torch.distributions.Normal):
        return lambda noise: base.loc + base.scale * noise
    if isinstance(base, NormalizingFlow) and (inner := from_normal(base.base)):
        return lambda noise: base.transform.inv(inner(noise))
    return None


def observed(distribution: Distribution, x: Tensor) -> tuple[Distribution, Tensor]:
    """The distribution of the cells of `x` that are not NaN, and `x` with harmless values in the rest."""
    base = _base(distribution)
    if base.event_shape:
        raise ValueError(
            "missing=True needs a decoder that returns an Independent distribution over single cells, "
            f"not {type(base).__name__}"
        )
    present = ~x.isnan()
    values = support(base)
    # A masked NaN or infinity would still reach the gradient, so the filler lies inside the support.
    filler = getattr(values, "lower_bound", 0) if values.is_discrete else transform_to(values)(x.new_zeros(()))
    masked = dist.MaskedDistribution(to_pyro(base), present).to_event(len(distribution.event_shape))
    return masked, torch.where(present, x, filler)


def bound(x: Tensor, limit: float) -> Tensor:
    """A smooth clamp to ±`limit`, with slope one at zero."""
    return limit * torch.tanh(x / limit)
