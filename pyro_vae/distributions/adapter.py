"""The adapter that takes any torch or Zuko distribution into Pyro."""

from typing import Any

import pyro.distributions as dist
import torch
from pyro.contrib.zuko import ZukoToPyro
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Size, Tensor
from torch.distributions import Distribution, Independent, constraints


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


def unwrap(distribution: Distribution) -> Distribution:
    """The distribution inside any wrappers."""
    while isinstance(distribution, (Independent, dist.MaskedDistribution, Adapter)):
        distribution = distribution.dist if isinstance(distribution, Adapter) else distribution.base_dist
    return distribution


def support(distribution: Distribution) -> constraints.Constraint:
    """The values that one cell may take. Zuko's distributions do not say, and are taken to be real."""
    try:
        constraint: Any = distribution.support
    except NotImplementedError:
        return constraints.real
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    return constraints.real if constraint is None or constraint.event_dim else constraint
