"""Gaussian posteriors."""

import math
from collections.abc import Callable, Sequence

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ..distributions import bound
from ..limits import integer
from ..nets import ResMLP
from ..parts.network import NetFactory, Shape
from ..registry import register_encoder
from .base import Encoder

MAX_FULL_LATENT = 512


@register_encoder("diagonal")
class Diagonal(Encoder):
    """A Gaussian with independent latents, N(μ(x), diag σ(x)²) (Kingma and Welling, 2014)."""

    def __init__(
        self,
        shape: Shape,
        latent: int,
        net: NetFactory = ResMLP,
        context: int = 0,
        missing: bool = False,
        categories: Sequence[int] = (),
        proportions: bool = False,
        reader: Callable | None = None,
        stepwise: bool = False,
    ):
        super().__init__(shape, latent, 0, net, context, missing, categories, proportions, reader, stepwise)

    def forward(self, x: Tensor, y: Tensor | None = None) -> Distribution:
        loc, scale, _ = self.encode(x, y)
        return dist.Normal(loc, scale).to_event(1)


@register_encoder("full")
class Full(Encoder):
    """A Gaussian with a full covariance LLᵀ, where L = diag(σ)(I + A) and A is strictly lower triangular."""

    lower: Tensor

    def __init__(
        self,
        shape: Shape,
        latent: int,
        net: NetFactory = ResMLP,
        context: int = 0,
        missing: bool = False,
        categories: Sequence[int] = (),
        proportions: bool = False,
        reader: Callable | None = None,
        stepwise: bool = False,
    ):
        integer("latent, with encoder='full',", latent, 1, MAX_FULL_LATENT)
        super().__init__(
            shape, latent, latent * (latent - 1) // 2, net, context, missing, categories, proportions, reader, stepwise
        )
        rows, columns = torch.tril_indices(latent, latent, -1)
        self.register_buffer("lower", rows * latent + columns, persistent=False)
        # The inverse of I + A can grow as (1 + max|A|)^(latent − 1). This keeps that within float32's reach.
        self.limit = min(10.0, 1e4 ** (1 / max(latent - 1, 1)) - 1)

    def forward(self, x: Tensor, y: Tensor | None = None) -> Distribution:
        loc, scale, extra = self.encode(x, y)
        latent = self.split[0]
        eye = torch.eye(latent, dtype=loc.dtype, device=loc.device).flatten().expand(*loc.shape[:-1], -1)
        unit = eye.scatter(-1, self.lower.expand_as(extra), bound(extra / 4, self.limit))
        return _Correlated(loc, scale_tril=scale[..., None] * unit.unflatten(-1, (latent, latent)))


class _Correlated(dist.MultivariateNormal):
    """Inverts each factor once if it is to score many points, since a product is much faster than a solve."""

    def log_prob(self, value: Tensor) -> Tensor:
        factor, latent = self.scale_tril, self.event_shape[0]
        if torch.broadcast_shapes(value.shape, self.loc.shape).numel() <= 2 * factor.numel():
            return super().log_prob(value)
        offset = value - self.loc
        eye = torch.eye(latent, dtype=factor.dtype, device=factor.device)
        white = torch.einsum("...ij,...j->...i", torch.linalg.solve_triangular(factor, eye, upper=False), offset)
        log_determinant = factor.diagonal(0, -2, -1).log().sum(-1)
        return -white.square().sum(-1) / 2 - log_determinant - latent * math.log(2 * math.pi) / 2
