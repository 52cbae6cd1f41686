"""Decoders for counts whose cells are independent given z."""

from typing import Any

import torch
from torch import Tensor, nn

from ...decoders.base import Decoder, smoothed_mean
from ...distributions import bound
from ...nets import ResMLP
from ...parts.network import NetFactory, Shape
from ...registry import register_decoder
from . import likelihoods


@register_decoder("poisson")
class Poisson(Decoder):
    """Counts. A row's total is explained by z alone, like everything else about it."""

    def start(self, x: Tensor) -> Tensor:
        return smoothed_mean(x).log()

    def log_mean(self, h: Tensor) -> Tensor:
        return bound(h, 15) + self.baseline

    def cells(self, h: Tensor) -> Any:
        return likelihoods.Poisson(self.log_mean(h).exp())


@register_decoder("negative_binomial")
class NegativeBinomial(Poisson):
    """Overdispersed counts, with variance m + m²/r for a mean m and a learned r for each column."""

    def __init__(self, latent: int, shape: Shape, net: NetFactory = ResMLP, context: int = 0):
        super().__init__(latent, shape, net, context)
        self.dispersion = nn.Parameter(torch.zeros(shape))

    def log_dispersion(self) -> Tensor:
        return bound(1 + 4 * self.dispersion, 12)  # the factor lets it cross its range in a short run

    def cells(self, h: Tensor) -> Any:
        log_total = self.log_dispersion()
        return likelihoods.NegativeBinomial(log_total.exp(), logits=self.log_mean(h) - log_total)
