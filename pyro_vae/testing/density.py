"""Whether a distribution's density integrates to one over its support, and its draws follow that density."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from pyro.distributions import MultivariateStudentT
from torch import Size, Tensor
from torch.distributions import Distribution, Independent, biject_to, constraints

from ..distributions import bounds, is_on_sphere, support
from ..runtime import warn

DRAWS = 20_000


class Unconstrained(NamedTuple):
    """A continuous distribution in coordinates that may take any real value."""

    draws: Tensor
    log_prob: Callable[[Tensor], Tensor]
    unsure: float = 0  #: the share of the mass that lies too near an edge for float32 to tell


def require(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def check_density(distribution: Distribution) -> None:
    """Integrate the density, and compare the quantiles that it implies with those of the sampler."""
    values, cells = support(distribution), math.prod(distribution.event_shape)
    # Independent cells are checked one by one, which stays sharp however many there are.
    by_cell = isinstance(distribution, Independent) and not distribution.base_dist.event_shape
    draws = distribution.sample(Size([max(500, DRAWS * 4 // max(4, cells)) if by_cell else DRAWS]))
    inside = values.check(draws).float().mean()
    require(inside > 0.99, f"{1 - inside:.0%} of its draws lie outside its support, {values}")
    if isinstance(distribution, Independent) and by_cell:
        whole, distribution = distribution.log_prob(draws[:8]).flatten(), distribution.base_dist
        summed = distribution.log_prob(draws[:8]).flatten(1).sum(1)
        require(
            torch.allclose(whole, summed, atol=1e-3), "it is not normalised: log_prob is not the sum over its cells"
        )
    if values.is_discrete:
        (_check_counts if by_cell else _check_outcomes)(distribution, draws)
    elif (free := _unconstrained(distribution, draws, by_cell)) is None:
        warn(f"no way to integrate over the support {values} is known, so the density was not checked")
    else:
        (_check_cells if by_cell else _check_vectors)(free)


def _unconstrained(distribution: Distribution, draws: Tensor, by_cell: bool) -> Unconstrained | None:
    values = support(distribution)
    if values is constraints.real:
        return Unconstrained(draws, distribution.log_prob)
    if is_on_sphere(values, draws):
        # With the length of a standard normal vector, a direction becomes a point in space.
        size = draws.shape[-1]
        constant = (size / 2 - 1) * math.log(2) + math.lgamma(size / 2)

        def in_space(x: Tensor) -> Tensor:
            radial = (x.square().sum(-1) / 2 + constant).reshape(len(x), -1).sum(1)
            return distribution.log_prob(x / x.norm(dim=-1, keepdim=True)).flatten() - radial

        return Unconstrained(draws * torch.randn_like(draws).norm(dim=-1, keepdim=True), in_space)
    try:
        to_support = biject_to(values)
    except NotImplementedError:
        if not by_cell:
            return None
        return Unconstrained(draws, lambda x: distribution.log_prob(x).masked_fill(~values.check(x), -math.inf))

    def pulled_back(u: Tensor) -> Tensor:
        x = to_support(u)
        log_prob, stretch = distribution.log_prob(x), to_support.log_abs_det_jacobian(u, x)
        return log_prob + stretch if by_cell else log_prob.flatten() + stretch.reshape(len(u), -1).sum(1)

    free = to_support.inv(draws).nan_to_num(0, 50, -50)
    at_edge = (free.abs() > 12).flatten(1)
    return Unconstrained(free, pulled_back, float((at_edge if by_cell else at_edge.any(1)).double().mean(0).max()))


def _check_cells(free: Unconstrained) -> None:
    """By quadrature for each cell, with points that are densest among the draws."""
    draws = free.draws.flatten(1).double()
    first, middle, third = draws.quantile(draws.new_tensor([0.25, 0.5, 0.75]), 0)
    edges = middle + (third - first) * torch.linspace(-math.pi / 2, math.pi / 2, 4002).to(draws)[1:-1, None].tan()
    points = (edges[1:] + edges[:-1]) / 2
    log_prob = free.log_prob(points.float().reshape(-1, *free.draws.shape[1:])).flatten(1)
    _compare(draws, points, (log_prob.exp().nan_to_num(0, 0) * edges.diff(dim=0)), 0, free.unsure)


def _check_vectors(free: Unconstrained) -> None:
    """By importance sampling, from a heavy-tailed cover of the draws."""
    draws = free.draws.flatten(1).double()
    low, high = draws.quantile(draws.new_tensor([0.01, 0.99]), 0)
    bulk = draws.clamp(low, high)
    covariance = torch.atleast_2d(bulk.T.cov())
    factor = torch.linalg.cholesky(covariance + 1e-6 * covariance.diag().diag())
    cover = MultivariateStudentT(draws.new_tensor(3.0), bulk.mean(0), factor)
    points = cover.sample(Size([2 * DRAWS]))
    log_prob = free.log_prob(points.float().reshape(-1, *free.draws.shape[1:])).flatten()
    weights = (log_prob - cover.log_prob(points)).exp().nan_to_num(0, 0) / len(points)
    # Sums and differences of neighbours show a sampler that has the marginals right and no more.
    points, draws = (torch.cat([v, v + v.roll(1, 1), v - v.roll(1, 1)], 1) for v in (points, draws))
    _compare(draws, points, weights[:, None], float(weights.std()) * math.sqrt(len(weights)), free.unsure)


def _check_counts(distribution: Distribution, draws: Tensor) -> None:
    """By a sum over each cell's integers."""
    low, high = bounds(support(distribution))
    low, high = max(low, 3 * float(draws.min().clamp(max=0)) - 20), min(high, 3 * float(draws.max()) + 20)
    points = torch.arange(low, high + 1).to(draws).reshape(-1, *[1] * (draws.ndim - 1)).expand(-1, *draws.shape[1:])
    weights = distribution.log_prob(points).exp().nan_to_num(0) * support(distribution).check(points)
    _compare(draws.flatten(1).double(), points.flatten(1), weights.flatten(1), 0, 0)


def _check_outcomes(distribution: Distribution, draws: Tensor) -> None:
    """By the outcomes that were drawn. Those that were not hold about the share of those drawn once (Good, 1953)."""
    outcomes, counts = draws.unique(dim=0, return_counts=True)
    probabilities = distribution.log_prob(outcomes).flatten().double().exp()
    mass = probabilities.sum() + (counts == 1).sum() / len(draws)
    require(abs(mass - 1) < 0.03, f"it is not normalised: its probabilities sum to about {mass:.3g}")
    gap = (probabilities - counts / len(draws)).abs().max()
    require(gap < 0.025, f"its draws do not follow its probabilities: an outcome is off by {gap:.0%} of the mass")


def _compare(draws: Tensor, points: Tensor, weights: Tensor, error: float, unsure: float) -> None:
    """`weights` are the masses at `points`, with a column for each number, and sum to within about `error`."""
    mass = weights.sum(0)
    worst = float(mass[(mass - 1).abs().argmax()])
    if unsure > 0.2:
        warn("the draws lie too near the support's edge for float32, so the density was not checked")
        return
    allowed = 0.02 + 5 * min(error, 0.1) + 3 * unsure
    require(abs(worst - 1) < allowed, f"it is not normalised: its density integrates to {worst:.3g}")
    for cut in draws.quantile(draws.new_tensor([0.05, 0.25, 0.5, 0.75, 0.95]), 0, interpolation="lower"):
        gap = float(((weights * (points <= cut)).sum(0) / mass - (draws <= cut).double().mean(0)).abs().max())
        allowed = 0.005 + 2.5 / math.sqrt(len(draws)) + 3 * (error + unsure)
        require(gap < allowed, f"its draws do not follow its density: a quantile is off by {gap:.0%} of the mass")
