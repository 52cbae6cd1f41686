"""Questions that can be asked of any distribution, whichever library made it."""

import math
from collections.abc import Callable

import pyro.distributions as dist
import torch
from torch import Size, Tensor
from torch.distributions import Categorical, Distribution, Independent, MixtureSameFamily, constraints, transform_to
from zuko.distributions import NormalizingFlow

from .adapter import Adapter, support, to_pyro, unwrap
from .incomplete import Incomplete


def is_gaussian(distribution: Distribution) -> bool:
    """Whether it draws as torch's normal distributions do."""
    return type(unwrap(distribution)).rsample in (dist.Normal.rsample, dist.MultivariateNormal.rsample)


def is_on_sphere(values: constraints.Constraint, draws: Tensor) -> bool:
    """Whether a support is the unit sphere. Torch has no constraint for that, so any class may stand for it."""
    if values.is_discrete or not values.event_dim or values is constraints.simplex or draws.is_meta:
        return False
    return bool((draws.norm(dim=-1) - 1).abs().max() < 1e-4)


def bounds(values: constraints.Constraint) -> tuple[float, float]:
    """The least and the greatest value that any cell may take."""
    if values is constraints.boolean:
        return 0, 1
    low, high = getattr(values, "lower_bound", -math.inf), getattr(values, "upper_bound", math.inf)
    return float(torch.as_tensor(low).min()), float(torch.as_tensor(high).max())


def all_within(values: constraints.Constraint, x: Tensor) -> bool:
    """Whether all of `x` are among the values. For whole numbers this is ten times as fast as their own `check`."""
    if isinstance(values, (constraints.integer_interval, type(constraints.nonnegative_integer))):
        return not x.frac().abs().max() and bool(values.check(torch.stack(x.aminmax())).all())
    return bool(values.check(x).all())


def mean(distribution: Distribution, draws: int = 64) -> Tensor:
    """The mean or, for a distribution that has no formula for it, an average of draws."""
    base = unwrap(distribution)
    try:
        return base.mean
    except NotImplementedError:
        return base.sample(Size([draws])).mean(0)


def is_nominal(distribution: Distribution) -> bool:
    """Whether its values are codes that have no order: it is discrete, and has a mode but no mean."""
    base = unwrap(distribution)
    if isinstance(base, MixtureSameFamily):
        return is_nominal(base.component_distribution)
    lacks_mean = type(base).mean in (Distribution.mean, Categorical.mean)  # the latter is NaN
    return lacks_mean and type(base).mode is not Distribution.mode and support(base).is_discrete


def level_probabilities(distribution: Distribution) -> Tensor | None:
    """For cells that are each one of the levels 0, 1, 2, ...: their probabilities along one more axis. Else None."""
    base = unwrap(distribution)
    if isinstance(base, MixtureSameFamily) and (probs := level_probabilities(base.component_distribution)) is not None:
        weights, cells = base.mixture_distribution.probs, len(base.event_shape)
        return (weights.reshape(*weights.shape, *[1] * (cells + 1)) * probs).sum(-2 - cells)
    probs = getattr(base, "probs", None)
    return probs if isinstance(probs, Tensor) and probs.ndim > len(base.batch_shape + base.event_shape) else None


def point_estimate(distribution: Distribution) -> Tensor:
    """The one value that stands for a distribution: its mean or, among codes, its mode."""
    if not is_nominal(distribution):
        return mean(distribution)
    base = unwrap(distribution)
    mode = (
        probs.argmax(-1)
        if isinstance(base, MixtureSameFamily) and (probs := level_probabilities(base)) is not None
        else base.mode
    )
    return mode if mode.is_floating_point() else mode.float()


def from_normal(distribution: Distribution) -> Callable[[Tensor], Tensor] | None:
    """The map from standard normal noise to draws, for a normal, a Zuko flow over one, or one with `noise_maps`."""
    base = unwrap(distribution)
    if hasattr(base, "noise_maps"):
        return base.noise_maps()[0]
    if isinstance(base, torch.distributions.Normal):
        return lambda noise: base.loc + base.scale * noise
    if isinstance(base, torch.distributions.MultivariateNormal):
        return lambda noise: base.loc + (base.scale_tril @ noise[..., None]).squeeze(-1)
    if isinstance(base, NormalizingFlow) and (inner := from_normal(base.base)):
        return lambda noise: base.transform.inv(inner(noise))
    return None


def to_normal(distribution: Distribution) -> Callable[[Tensor], Tensor] | None:
    """The inverse of `from_normal`."""
    base = unwrap(distribution)
    if hasattr(base, "noise_maps"):
        return base.noise_maps()[1]
    if isinstance(base, torch.distributions.Normal):
        return lambda value: (value - base.loc) / base.scale
    if isinstance(base, torch.distributions.MultivariateNormal):
        return lambda value: torch.linalg.solve(base.scale_tril, (value - base.loc)[..., None]).squeeze(-1)
    if isinstance(base, NormalizingFlow) and (inner := to_normal(base.base)):
        return lambda value: inner(base.transform(value))
    return None


def cells_of(distribution: Distribution) -> Distribution:
    """The distribution inside an `Independent` one, with any mask still on. A subclass's own density is kept."""
    if isinstance(distribution, Adapter):
        return cells_of(distribution.dist)
    if isinstance(distribution, Independent) and type(distribution).log_prob is Independent.log_prob:
        return cells_of(distribution.base_dist)
    return distribution


def observed(distribution: Distribution, x: Tensor, left_out: Tensor | None = None) -> tuple[Distribution, Tensor]:
    """The distribution of the cells of `x` that are neither NaN nor `left_out`, and a value that it can score."""
    if isinstance(distribution, Incomplete):
        return distribution.given_holes(x.isnan(), left_out), x
    base = cells_of(distribution)
    if base.event_shape:
        raise ValueError(
            "missing=True needs a decoder that returns an Independent distribution over single cells, "
            f"or an Incomplete one, not {type(base).__name__}"
        )
    present = ~x.isnan() if left_out is None else ~(x.isnan() | left_out)
    values = support(base)
    # A masked NaN or infinity would still reach the gradient, so the filler lies inside the support.
    filler = getattr(values, "lower_bound", 0) if values.is_discrete else transform_to(values)(x.new_zeros(()))
    masked = dist.MaskedDistribution(to_pyro(base), present).to_event(len(distribution.event_shape))
    return masked, torch.where(present, x, filler)


def bound(x: Tensor, limit: float) -> Tensor:
    """A smooth clamp to ±`limit`, with slope one at zero."""
    return limit * torch.tanh(x / limit)
