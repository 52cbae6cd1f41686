"""A posterior that is a flow."""

from collections.abc import Callable, Sequence

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform
from zuko.distributions import NormalizingFlow

from ..distributions import flows
from ..limits import integer
from ..nets import ResMLP
from ..parts.network import NetFactory, Shape
from ..registry import register_encoder
from .base import Encoder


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
        categories: Sequence[int] = (),
        proportions: bool = False,
        reader: Callable | None = None,
        stepwise: bool = False,
    ):
        super().__init__(
            shape,
            latent,
            integer("features", features),
            net,
            context,
            missing,
            categories,
            proportions,
            reader,
            stepwise,
        )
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
