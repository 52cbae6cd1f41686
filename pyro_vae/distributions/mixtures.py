"""Mixtures: one whose draws are cheap, and the components' shares of a point under any."""

import math
from typing import Any

import torch
import torch.nn.functional as F
import zuko
from torch import Size, Tensor
from torch.distributions import Categorical, Distribution, MixtureSameFamily

from .adapter import unwrap
from .helpers import mean


class MixtureOf(Distribution):
    """A mixture over the last batch axis of `components`, with the weights softmax(`logits`).

    The components have the batch axes of the logits, or none.
    """

    arg_constraints: dict = {}  # noqa: RUF012

    def __init__(self, components: Distribution, logits: Tensor):
        super().__init__(logits.shape[:-1], components.event_shape, validate_args=False)
        self.components, self.logits = components, logits

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.components.log_prob(value.unsqueeze(-2)) + self.logits.log_softmax(-1)).logsumexp(-1)

    @property
    def mean(self) -> Tensor:
        return (self.logits.softmax(-1)[..., None] * mean(self.components)).sum(-2)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = Size(sample_shape)
        if not shape.numel():
            return self.logits.new_empty(*shape, *self.batch_shape, *self.event_shape)
        chosen = Categorical(logits=self.logits, validate_args=False).sample(shape)
        if len(self.components.batch_shape) > 1:
            return self.components.sample(shape).take_along_dim(chosen[..., None, None], -2).squeeze(-2)
        # Each component makes only as many draws as the most chosen one needs.
        chosen = chosen.flatten()
        ranked, order = chosen.sort(stable=True)
        turn = torch.arange(len(chosen), device=chosen.device) - torch.searchsorted(ranked, ranked)
        draws = self.components.sample(Size([int(turn.max()) + 1]))
        return draws[turn, ranked][order.argsort()].reshape(*shape, *self.batch_shape, *self.event_shape)


class CoupledNormals(Distribution):
    """Gaussians with full covariances, along the last batch axis: (z − loc)(I + A) has independent cells of `scale`.

    A is the strictly upper triangle of each component's `coupling`. Scoring takes one product, and no solve.
    """

    arg_constraints: dict = {}  # noqa: RUF012

    def __init__(self, loc: Tensor, scale: Tensor, coupling: Tensor):
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)
        self.loc, self.scale = loc, scale
        self.eye = torch.eye(loc.shape[-1], dtype=loc.dtype, device=loc.device)
        self.factor = self.eye + coupling.triu(1)

    def log_prob(self, value: Tensor) -> Tensor:
        cells = (_times(value, self.factor) - _times(self.loc, self.factor)) / self.scale
        return -cells.square().sum(-1) / 2 - (self.scale * math.sqrt(2 * math.pi)).log().sum(-1)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        cells = self.scale * torch.randn_like(self.loc.expand(*sample_shape, *self.loc.shape))
        return self.loc + _times(cells, torch.linalg.solve_triangular(self.factor, self.eye, upper=True))


def _times(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Each component's vector times its matrix. One vector may serve all."""
    if vectors.shape[-2] == 1:
        return F.linear(vectors.squeeze(-2), matrices.mT.flatten(0, 1)).unflatten(-1, matrices.shape[:2])
    return torch.einsum("...ki,kij->...kj", vectors, matrices)


def responsibilities(distribution: Distribution, value: Tensor) -> Tensor | None:
    """The probability that each component drew the value, or None for a distribution that is no mixture."""
    match unwrap(distribution):
        case (
            MixtureOf(components=components, logits=logits) | zuko.distributions.Mixture(base=components, logits=logits)
        ):
            pass
        case MixtureSameFamily(component_distribution=components, mixture_distribution=weights):
            logits = weights.logits
        case _:
            return None
    return (components.log_prob(value.unsqueeze(-1 - len(components.event_shape))) + logits).softmax(-1)
