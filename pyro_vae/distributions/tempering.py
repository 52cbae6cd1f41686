"""Draws from narrower noise."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from .adapter import unwrap
from .helpers import from_normal, mean
from .mixtures import MixtureOf, responsibilities


def tempered(distribution: Distribution, temperature: float, like: Tensor) -> Tensor:
    """A draw whose normal noise has this spread. Under a mixture, it lies that much nearer to its component's mean."""
    base, shape = unwrap(distribution), distribution.batch_shape + distribution.event_shape
    if push := from_normal(distribution):
        return push(temperature * like.new_empty(shape).normal_())
    if isinstance(base, MixtureOf):
        z = distribution.sample()
        shares = responsibilities(base, z)
        assert shares is not None
        chosen = torch.distributions.OneHotCategorical(shares, validate_args=False).sample()
        centre = (chosen[..., None] * mean(base.components)).sum(-2)
        return centre.lerp(z, temperature)
    raise ValueError(
        f"temperature needs a normal prior, a flow over one or a built-in mixture, not a {type(base).__name__}"
    )
