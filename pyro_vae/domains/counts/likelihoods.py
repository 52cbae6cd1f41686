"""Torch's distributions over a single count, made accurate for large ones."""

import pyro.distributions as dist
import torch
from torch import Tensor


def precise(*tensors: Tensor) -> list[Tensor]:
    """In float32 the terms of a count's density cancel to an error of a nat at counts of a million."""
    return [tensor.to(torch.float32 if tensor.is_mps else torch.float64) for tensor in tensors]


class Poisson(dist.Poisson):
    """Torch's Poisson, accurate for large counts."""

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        rate, x = precise(self.rate, value)
        return (x * rate.log() - rate - (x + 1).lgamma()).to(self.rate.dtype)


class NegativeBinomial(dist.NegativeBinomial):
    """Torch's negative binomial, accurate for large counts."""

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        # The shape and the counts repeat along the axes of draws, and log-gamma is slow: skip the repeats.
        total = self.total_count[tuple(slice(None if stride else 1) for stride in self.total_count.stride())]
        total, logits, x = precise(total, self.logits, value)
        ways = (total + x).lgamma() - total.lgamma() - (x + 1).lgamma()
        return (ways + x * logits - (total + x) * (1 + logits.exp()).log()).to(self.logits.dtype)
