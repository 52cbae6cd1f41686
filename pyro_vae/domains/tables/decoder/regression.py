"""What a Gaussian over the columns' normal scores expects of each cell. The network learns only what that misses."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .facts import EVERY

FOLDS = 8
FLOOR = 1e-3  #: the least variance in any direction
MAX_SOLVED = 100  #: in a wider table, solving a system for each row would cost far more than the network


class Expected(NamedTuple):
    """The mean and the spread of each column's normal score."""

    mean: Tensor
    spread: Tensor


class Regression(nn.Module):
    """Until it has seen rows, it expects a standard normal everywhere."""

    centre: Tensor
    scale: Tensor
    correlation: Tensor
    weights: Tensor  #: of the columns that are drawn before each
    variance: Tensor  #: what those leave unexplained

    def __init__(self, count: int):
        super().__init__()
        zeros, eye = torch.zeros(count), torch.eye(count)
        start = {"centre": zeros, "scale": zeros + 1, "correlation": eye, "weights": 0 * eye, "variance": zeros + 1}
        for name, value in start.items():
            self.register_buffer(name, value)

    def initialize(self, scores: Tensor, order: list[int]) -> None:
        """From rows of scores, with NaN for each cell that has none."""
        scores = scores.cpu().double()
        centre = scores.nanmean(0).nan_to_num(0)
        scale = (scores - centre).square().nanmean(0).sqrt().nan_to_num(0).clamp(min=0.05)
        correlation = _correlation((scores - centre) / scale)
        factor = torch.linalg.cholesky(correlation[order][:, order])
        turn, eye = torch.tensor(order).argsort(), torch.eye(len(order))
        weights = eye - (factor.diagonal()[:, None] * torch.linalg.solve_triangular(factor, eye.double(), upper=False))
        found = centre, scale, correlation, weights.tril(-1)[turn][:, turn], factor.diagonal().square()[turn]
        for buffer, value in zip(self.buffers(), found, strict=True):
            buffer.copy_(value)

    def in_order(self, scores: Tensor, seen: Tensor, columns: slice = EVERY) -> Expected:
        """From the `seen` cells that are drawn before each column. One that is not seen adds to the spread."""
        weights = self.weights[columns].T
        variance = self.variance[columns] + (~seen).to(weights) @ weights.square()
        return Expected((scores - self.centre) / self.scale * seen @ weights, variance.clamp(max=1).sqrt())

    def from_others(self, scores: Tensor, seen: Tensor) -> Expected:
        """From all the `seen` cells, but a column's own."""
        if len(self.centre) > MAX_SOLVED:
            return Expected(torch.zeros_like(scores), torch.ones_like(scores))
        scores, eye = (scores - self.centre) / self.scale * seen, torch.ones_like(self.centre).diag_embed()
        both = seen[..., None] & seen[..., None, :]
        precision = torch.linalg.inv_ex(torch.where(both, self.correlation, eye))[0]
        own, pulls = precision.diagonal(0, -2, -1), (precision * scores[..., None, :]).sum(-1)
        explained = ((precision * both) @ self.correlation * self.correlation).sum(-2)
        mean = torch.where(seen, scores - pulls / own, pulls @ self.correlation)
        return Expected(mean, torch.where(seen, 1 / own, 1 - explained).clamp(FLOOR, 1).sqrt())


def _correlation(x: Tensor) -> Tensor:
    """Of standardised columns with NaN. Each principal axis of some rows gets the variance that it has in the others.

    Few rows then show no relation that is only noise, and no shrinkage needs choosing (Lam, 2016).
    """
    eye, present, x = torch.eye(x.shape[1]).double(), (~x.isnan()).double(), x.nan_to_num(0)
    if len(x) < 2 * FOLDS:
        return eye
    varies = x.any(0)
    sums, counts = (torch.stack([t[k::FOLDS].T @ t[k::FOLDS] for k in range(FOLDS)]) for t in (x, present))
    axes = torch.linalg.eigh((sums.sum(0) - sums) / (counts.sum(0) - counts).clamp(min=1))[1]
    variances = (axes * (sums / counts.clamp(min=1) @ axes)).sum(1).mean(0)
    # Pairs are measured on different rows if there are holes, and need not fit together.
    floor = FLOOR + 2 * (1 - present[:, varies].mean().nan_to_num(1)).sqrt() / len(x) ** 0.5
    covariance = (axes * variances.clamp(min=floor) @ axes.mT).mean(0)
    spreads = covariance.diagonal().sqrt()
    return torch.where(varies & varies[:, None], covariance / spreads / spreads[:, None], eye)
