"""Distributions for the built-in decoders, where torch's own are slow or lose precision."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor


class Bernoulli(dist.Bernoulli):
    """Torch's Bernoulli, which also scores values of another dtype."""

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value.to(self.logits.dtype))


class ContinuousBernoulli(dist.ContinuousBernoulli):
    """The density l·exp(l·x) / (exp l − 1) on [0, 1].

    Torch works through clamped probabilities, so its density does not integrate to one once |l| passes 16.
    """

    def _steepness(self) -> tuple[Tensor, Tensor]:
        """|l|, kept off the removable singularity at zero, and where the series is used instead."""
        small = self.logits.abs() < 0.1
        return self.logits.abs().masked_fill(small, 1), small

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        value = value.to(self.logits.dtype)
        steep, small = self._steepness()
        series = self.logits * (value - 0.5 - self.logits / 24)
        exact = self.logits * (value - (self.logits > 0).to(value.dtype)) + (steep / (1 - (-steep).exp())).log()
        return torch.where(small, series, exact)

    @property
    def mean(self) -> Tensor:
        steep, small = self._steepness()
        lean = 1 / (1 - (-steep).exp()) - 1 / steep - 0.5
        return 0.5 + torch.where(small, self.logits / 12, self.logits.sign() * lean)

    def icdf(self, value: Tensor) -> Tensor:
        rising, steep = self.logits > 0, self.logits.abs().clamp(min=1e-6)
        distance = -torch.log1p(torch.where(rising, 1 - value, value) * torch.expm1(-steep)) / steep
        return torch.where(rising, 1 - distance, distance).clamp(0, 1)


class Categorical(dist.Categorical):
    """Torch's categorical, whose draws are floats like the data."""

    def sample(self, sample_shape: Any = ()) -> Tensor:
        u = torch.rand(*sample_shape, *self.batch_shape, 1, dtype=self.logits.dtype, device=self.logits.device)
        return (self.probs.cumsum(-1)[..., :-1] <= u).sum(-1).to(u.dtype)


class OrderedCategorical(Categorical):
    """One whose levels are in order, so that it has a mean."""

    @property
    def mean(self) -> Tensor:
        return (self.probs * torch.arange(self.probs.shape[-1]).to(self.probs)).sum(-1)


def log_logistic_mass(start: Tensor, stop: Tensor, length: Tensor) -> Tensor:
    """log(σ(stop) − σ(start)). Given the `length` between them, it is exact for a narrow cell and in the tails."""
    # The difference is σ(stop) σ(−start) (1 − exp(−length)). Past 30 a factor is one, and torch is slow to find out.
    near = length.clamp(max=30)
    gap = torch.where(length < 0.01, near * (1 - near / 2), 1 - (-near).exp())
    factors = stop.abs().clamp(max=30).sigmoid() * start.abs().clamp(max=30).sigmoid() * gap
    return factors.log() + stop.clamp(max=0) - start.clamp(min=0)
