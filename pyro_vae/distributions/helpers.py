"""Questions that can be asked of any distribution, whichever library made it."""

from collections.abc import Callable

import pyro.distributions as dist
import torch
from torch import Size, Tensor
from torch.distributions import Distribution, TransformedDistribution, transform_to
from zuko.distributions import NormalizingFlow

from .adapter import support, to_pyro, unwrap


def is_flow(distribution: Distribution) -> bool:
    """Whether it can score its own draws cheaply, but other points perhaps slowly or not at all."""
    base = unwrap(distribution)
    return isinstance(base, TransformedDistribution) or hasattr(base, "rsample_and_log_prob")


def mean(distribution: Distribution, draws: int = 64) -> Tensor:
    """The mean or, for a distribution that has no formula for it, an average of draws."""
    base = unwrap(distribution)
    if isinstance(base, torch.distributions.Categorical):  # torch gives NaN
        return base.probs @ torch.arange(base.probs.shape[-1]).to(base.probs)
    try:
        return base.mean
    except NotImplementedError:
        return base.sample(Size([draws])).mean(0)


def from_normal(distribution: Distribution) -> Callable[[Tensor], Tensor] | None:
    """The map from standard normal noise to draws, for a diagonal normal or a Zuko flow over one."""
    base = unwrap(distribution)
    if isinstance(base, torch.distributions.Normal):
        return lambda noise: base.loc + base.scale * noise
    if isinstance(base, NormalizingFlow) and (inner := from_normal(base.base)):
        return lambda noise: base.transform.inv(inner(noise))
    return None


def observed(distribution: Distribution, x: Tensor) -> tuple[Distribution, Tensor]:
    """The distribution of the cells of `x` that are not NaN, and `x` with harmless values in the rest."""
    base = unwrap(distribution)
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
