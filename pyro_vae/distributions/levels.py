"""A categorical over many levels, whose logits are never all in memory at once."""

from collections.abc import Callable, Iterator
from typing import Any

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import constraints

from .likelihoods import OrderedCategorical


class Levels(dist.TorchDistribution):
    """A categorical with the logits `weights @ curves + baseline`.

    Args:
        weights: A few numbers for each cell, along the last axis.
        curves: What each of those adds to each level.
        baseline: One row of logits for all cells, or one for each along the last axis of cells.
    """

    arg_constraints: dict = {}  # noqa: RUF012

    def __init__(self, weights: Tensor, curves: Tensor, baseline: Tensor):
        self.weights, self.curves, self.baseline = weights, curves, baseline
        super().__init__(weights.shape[:-1], validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.curves.shape[1] - 1)

    @property
    def probs(self) -> Tensor:
        return (self.weights @ self.curves + self.baseline).softmax(-1)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Levels:  # type: ignore[override]
        return type(self)(self.weights.expand(*batch_shape, -1), self.curves, self.baseline)

    def log_prob(self, value: Tensor) -> Tensor:
        level, (groups, count) = value.long(), self.baseline.shape
        start = self.baseline.flatten()[level + count * torch.arange(groups, device=level.device)]
        logit = (self.weights * F.embedding(level, self.curves.T)).sum(-1) + start
        return logit - _LogNormaliser.apply(self._grouped(), self.curves, self.baseline).reshape(self.batch_shape)

    @property
    def mode(self) -> Tensor:
        return self._of_each_piece(lambda piece: piece.mode.to(self.weights.dtype))

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.expand((*sample_shape, *self.batch_shape))._of_each_piece(OrderedCategorical.sample)

    def _grouped(self) -> Tensor:
        return self.weights.reshape(-1, len(self.baseline), len(self.curves))

    def _of_each_piece(self, compute: Callable[[OrderedCategorical], Tensor]) -> Tensor:
        pieces = _pieces(self._grouped(), self.curves, self.baseline)
        found = [compute(OrderedCategorical(logits=logits, validate_args=False)) for _, logits in pieces]
        return torch.cat(found).reshape_as(self.weights[..., 0])


class OrderedLevels(Levels):
    """One whose levels are in order, so that it has a mean."""

    @property
    def mean(self) -> Tensor:
        return self._of_each_piece(lambda piece: piece.mean)


def _pieces(weights: Tensor, curves: Tensor, baseline: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The logits of some cells at a time: on a CPU as many as stay in its cache. An exported graph has one piece."""
    size = max(1, (2**18 if weights.is_cpu else 2**24) // baseline.numel())
    cuts = [slice(None)] if torch.jit.is_tracing() else [slice(k, k + size) for k in range(0, len(weights) or 1, size)]
    return ((cut, (weights[cut] @ curves).add_(baseline)) for cut in cuts)


class _LogNormaliser(torch.autograd.Function):
    """The log-sum-exp of each cell's logits, which the backward pass finds again rather than keeping them."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, curves: Tensor, baseline: Tensor) -> Tensor:
        ctx.save_for_backward(weights, curves, baseline)
        return torch.cat([logits.logsumexp(-1) for _, logits in _pieces(weights, curves, baseline)])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        weights, curves, baseline = ctx.saved_tensors
        by_weights, by_curves = [], torch.zeros_like(curves)
        for cut, logits in _pieces(weights, curves, baseline):
            probs, factor = logits.softmax(-1), grad[cut, :, None]
            by_weights.append(factor * (probs @ curves.T))
            by_curves.addmm_((factor * weights[cut]).flatten(0, 1).T, probs.flatten(0, 1))
        return torch.cat(by_weights), by_curves, None
