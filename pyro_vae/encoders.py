"""Encoders q(z|x): `encoder(shape, latent)` builds a module that maps rows to a distribution."""

import math
from collections.abc import Sequence

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform
from zuko.distributions import NormalizingFlow

from . import flows
from .coder import Coder, NetFactory, Shape
from .distributions import bound
from .limits import integer
from .nets import ResMLP
from .registry import register_encoder
from .scaling import Scaler, soften

MAX_FULL_LATENT = 512


class Encoder(Coder):
    """Maps rows to a Gaussian's mean and scale, and to `extra` more numbers for a subclass to use."""

    def __init__(self, shape: Shape, latent: int, extra: int, net: NetFactory, context: int, missing: bool):
        # With missing values the network also sees which cells are absent, as more columns or channels.
        grid = (1, *shape) if missing and len(shape) == 2 else shape
        super().__init__(net, (grid[0] * (1 + missing), *grid[1:]), (2 * latent + extra,), context)
        self.shape, self.grid, self.missing = shape, grid, missing
        self.split = (latent, latent, extra)
        self.scaler = Scaler(shape)

    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        super().initialize(x, y)
        self.scaler.initialize(x)

    def encode(self, x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        h = self.scaler(x)
        if len(self.shape) == 1:
            h = soften(h)
        if self.missing:
            h = h.reshape(*h.shape[: -len(self.shape)], *self.grid)
            absent = h.isnan()
            h = torch.cat([h.masked_fill(absent, 0), absent.to(h.dtype)], -len(self.grid))
        loc, log_scale, extra = self.run(h, y).split(self.split, -1)
        return loc, (bound(log_scale + 2, 6) - 3).exp(), extra  # from e⁻⁹ to e³, and about e⁻¹ at first


@register_encoder("diagonal")
class Diagonal(Encoder):
    """A Gaussian with independent latents, N(μ(x), diag σ(x)²) (Kingma and Welling, 2014)."""

    def __init__(self, shape: Shape, latent: int, net: NetFactory = ResMLP, context: int = 0, missing: bool = False):
        super().__init__(shape, latent, 0, net, context, missing)

    def forward(self, x: Tensor, y: Tensor | None = None) -> Distribution:
        loc, scale, _ = self.encode(x, y)
        return dist.Normal(loc, scale).to_event(1)


@register_encoder("full")
class Full(Encoder):
    """A Gaussian with a full covariance LLᵀ, where L = diag(σ)(I + A) and A is strictly lower triangular."""

    lower: Tensor

    def __init__(self, shape: Shape, latent: int, net: NetFactory = ResMLP, context: int = 0, missing: bool = False):
        integer("latent, with encoder='full',", latent, 1, MAX_FULL_LATENT)
        super().__init__(shape, latent, latent * (latent - 1) // 2, net, context, missing)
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


@register_encoder("iaf")
class IAF(Encoder):
    """An inverse autoregressive flow over a diagonal Gaussian (Kingma and others, 2016).

    A draw and its density cost one network pass for each transform. The density of any other point costs
    one for each latent as well.

    Args:
        transforms: The number of autoregressive transforms.
        hidden_features: The hidden layers of each transform's network.
        features: How many numbers about the row the transforms see.
    """

    nodes: Tensor

    def __init__(
        self,
        shape: Shape,
        latent: int,
        net: NetFactory = ResMLP,
        context: int = 0,
        missing: bool = False,
        transforms: int = 2,
        hidden_features: Sequence[int] = (128, 128),
        features: int = 32,
    ):
        super().__init__(shape, latent, integer("features", features), net, context, missing)
        self.transform = flows.autoregressive(latent, transforms, hidden_features, context=features).transform
        half = torch.special.ndtri(torch.quasirandom.SobolEngine(latent, scramble=True).draw(8).clamp(1e-3, 0.999))
        self.register_buffer("nodes", torch.cat([half, -half]))

    def forward(self, x: Tensor, y: Tensor | None = None) -> Distribution:
        loc, scale, features = self.encode(x, y)
        return _Pushed(flows.with_lean_inverse(self.transform(features)), loc, scale, self.nodes)


class _Pushed(NormalizingFlow):
    """A Gaussian pushed through `forward`. Its mean is taken over fixed `nodes`, so it is repeatable."""

    def __init__(self, forward: Transform, loc: Tensor, scale: Tensor, nodes: Tensor):
        super().__init__(forward.inv, dist.Normal(loc, scale).to_event(1))
        self.forward, self.loc, self.scale, self.nodes = forward, loc, scale, nodes

    @property
    def mean(self) -> Tensor:
        nodes = self.nodes.reshape(len(self.nodes), *[1] * (self.loc.ndim - 1), -1)
        return self.forward(self.loc + self.scale * nodes).mean(0)

    def expand(self, batch_shape: torch.Size, new: Distribution | None = None) -> Distribution:
        shape = (*batch_shape, -1)
        return _Pushed(self.forward, self.loc.expand(shape), self.scale.expand(shape), self.nodes)
