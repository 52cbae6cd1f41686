"""The adapter that takes any torch or Zuko distribution into Pyro."""

from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from pyro.contrib.zuko import ZukoToPyro
from pyro.distributions.torch_distribution import TorchDistributionMixin
from pyro.distributions.util import broadcast_shape
from torch import Size, Tensor
from torch.distributions import Distribution, Independent, constraints, kl_divergence, register_kl


class Adapter(ZukoToPyro):
    """`ZukoToPyro` with what `Predictive`, `NUTS` and the autoguides also need.

    Args:
        dist: Any torch distribution. It need not implement `expand`.
        remember: Score a flow's draw while making it. A posterior needs that, since its inverse is slow.
            A prior must not: the remembered density has no gradient with respect to the draw.
        leading: Batch axes added on the left, as by a plate.
        loss: A function of draws, by which `fit` trains the distribution in place of its log-density.
    """

    def __init__(
        self, dist: Distribution, remember: bool = False, leading: tuple[int, ...] = (), loss: Callable | None = None
    ):
        super().__init__(dist)
        self.remember, self.leading, self.loss = remember, Size(leading), loss

    @property
    def batch_shape(self) -> Size:
        return Size((*self.leading, *self.dist.batch_shape))

    @property
    def support(self) -> constraints.Constraint:
        values = support(self.dist)
        return constraints.independent(values, len(self.event_shape) - values.event_dim)

    @property
    def mean(self) -> Tensor:
        return self.dist.mean.expand(self.shape())

    def __call__(self, shape: Any = ()) -> Tensor:
        return self.rsample(shape) if self.has_rsample else self.sample(shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.dist.sample(Size((*sample_shape, *self.leading)))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        shape = Size((*sample_shape, *self.leading))
        return super().__call__(shape) if self.remember else self.dist.rsample(shape)

    def log_prob(self, x: Tensor) -> Tensor:
        log_prob = super().log_prob(x)
        return log_prob.expand(broadcast_shape(log_prob.shape, self.batch_shape))  # torch's own would import SymPy

    def expand(self, batch_shape: Any, _instance: Any = None) -> Adapter:  # type: ignore[override]
        shape = Size(batch_shape)
        split = len(shape) - len(self.dist.batch_shape)
        if shape[split:] == self.dist.batch_shape:
            return Adapter(self.dist, self.remember, shape[:split], self.loss)
        return Adapter(self.dist.expand(shape), self.remember, loss=self.loss)

    def __repr__(self) -> str:
        return f"Adapter({self.dist})"


@register_kl(Adapter, Adapter)
@register_kl(Adapter, Distribution)
@register_kl(Distribution, Adapter)
def _kl_through_adapter(p: Distribution, q: Distribution) -> Tensor:
    """Without this `TraceMeanField_ELBO` would find no closed form, and silently sample the KL instead."""
    kl = kl_divergence(*(side.dist if isinstance(side, Adapter) else side for side in (p, q)))
    return kl.expand(torch.broadcast_shapes(p.batch_shape, q.batch_shape))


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
    """The values that one cell may take or, as on a simplex, one vector.

    A distribution that does not say, as Zuko's do not, is taken to be real.
    """
    try:
        constraint: Any = unwrap(distribution).support
    except NotImplementedError:
        return constraints.real
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    return constraints.real if constraint is None or constraints.is_dependent(constraint) else constraint
