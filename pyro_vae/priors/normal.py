"""The fixed prior."""

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from ..registry import BuiltIn, register_prior


@register_prior("normal")
class Normal(BuiltIn):
    """The standard normal, N(0, I)."""

    capturable = True
    loc: Tensor
    scale: Tensor

    def __init__(self, latent: int):
        super().__init__()
        self.register_buffer("loc", torch.zeros(latent))
        self.register_buffer("scale", torch.ones(latent))

    def forward(self) -> Distribution:
        return dist.Normal(self.loc, self.scale).to_event(1)
