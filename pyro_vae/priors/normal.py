"""The Gaussian prior."""

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ..distributions import bound
from ..parts.network import ContextPart, shifts
from ..registry import register_prior


@register_prior("normal")
class Normal(ContextPart):
    """The standard normal, N(0, I).

    Conditioned, its mean and scale depend on `y`, as in the identifiable VAE (Khemakhem and others, 2020).
    """

    conditions_prior = False  # it cannot learn a cluster for each label, so the decoder follows y as it is
    loc: Tensor
    scale: Tensor

    def __init__(self, latent: int, context: int = 0):
        super().__init__(context)
        self.register_buffer("loc", torch.zeros(latent))
        self.register_buffer("scale", torch.ones(latent))
        self.shifts = shifts(context, (2, latent))

    def forward(self, y: Tensor | None = None) -> Distribution:
        y = self.scaled(y)
        if self.shifts is None:
            return dist.Normal(self.loc, self.scale).to_event(1)
        loc, log_scale = self.shifts(y).unbind(-2)
        return dist.Normal(self.loc + loc, self.scale * bound(log_scale, 8).exp()).to_event(1)
