"""The Gaussian process that is closest to some series, and what it makes of holes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

RIDGE = 1e-6  #: is added to each variance, which is one


class Smoother:
    """A vector autoregression, fitted by least squares. It works on the CPU in float64.

    Its precision ties each block of `lags` steps only to the next, so the time to fill a series grows as its length.

    Args:
        series: The examples, of the shape `(rows, steps, channels)`.
        y: Numbers for each, on which its mean depends. The first is a one.
        lags: How many steps it looks back, which must be fewer than an example has.
        aligned: Whether the mean also depends on the step.
    """

    def __init__(self, series: Tensor, y: Tensor, lags: int, aligned: bool):
        series, y, channels = series.double(), y.double(), series.shape[2]
        targets = series if aligned else series.mean(1, keepdim=True)
        self.means = torch.linalg.lstsq(y, targets.flatten(1), driver="gelsd").solution.unflatten(1, targets.shape[1:])
        series = series - torch.tensordot(y, self.means, 1)
        spread = series.std((0, 1))
        self.varies = spread > 1e-12 * self.means[0].abs().amax(0)
        self.scale, self.lags, size = spread.where(self.varies, 1), lags, lags * channels

        covariance, count = torch.zeros(size + channels, size + channels, dtype=series.dtype), 0
        for some in (series / self.scale).split(64):
            windows = some.unfold(1, lags + 1, 1).transpose(2, 3).reshape(-1, size + channels)
            covariance, count = covariance.addmm(windows.T, windows), count + len(windows)
        eye = torch.eye(len(covariance), dtype=series.dtype)
        factor = torch.linalg.cholesky(covariance / count + RIDGE * eye)
        whitening = torch.linalg.solve_triangular(factor, eye, upper=False)
        # The noise of the first block is `first` times its values. That of a later one takes the block before it too.
        self.first = whitening[:size, :size]
        shifted = [F.pad(whitening[size:], (k * channels, size - (k + 1) * channels)) for k in range(lags)]
        self.before, self.own = torch.cat(shifted).split(size, 1)
        self.grams = [factor.T @ factor for factor in (self.first, self.own, self.before)]
        self.link = self.own.T @ self.before

    def fill(self, series: Tensor, y: Tensor, copies: int, *, mirrored: bool) -> Tensor:
        """Copies of some series that all have the same holes, with those drawn, along a new second axis.

        If they are `mirrored`, the copies come in pairs whose mean is the expected value.
        """
        rows, steps, channels = series.shape
        mean = torch.tensordot(y.double(), self.means, 1)[:, torch.arange(steps).clamp(max=self.means.shape[1] - 1)]
        u = F.pad((series - mean) / self.scale, (0, 0, 0, -steps % self.lags), value=math.nan)
        u = u.reshape(rows, 1, -1, self.lags * channels)
        holes, u = u[0, 0].isnan(), u.nan_to_num(0)
        noise = torch.randn(rows, (copies + 1) // 2 if mirrored else copies, *u.shape[2:], dtype=u.dtype)
        noise = torch.cat([noise, -noise], 1)[:, :copies] if mirrored else noise
        # The holes take the values that bring the series' noise closest to the fresh one (Papandreou and Yuille, 2010).
        first = noise[:, :, :1] - u[:, :, :1] @ self.first.T
        later = noise[:, :, 1:] - u[:, :, 1:] @ self.own.T - u[:, :, :-1] @ self.before.T
        pull = torch.cat([first @ self.first, later @ self.own], 2) + F.pad(later @ self.before, (0, 0, 0, 1))
        found = self._solve(holes, pull.flatten(0, 1)).reshape(rows, copies, -1, channels)[:, :, :steps]
        return series[:, None].where(~series[:, None].isnan(), mean[:, None] + found * self.scale * self.varies)

    def _solve(self, holes: Tensor, pull: Tensor) -> Tensor:
        """Solves the block-tridiagonal system of the holes' precision, by elimination forwards and then back."""
        places = {block: holes[block].nonzero()[:, 0] for block in holes.any(1).nonzero()[:, 0].tolist()}
        found = torch.zeros_like(pull)
        gains: dict[int, Tensor] = {}
        for block, own in places.items():
            precision, wanted = self.grams[min(block, 1)][own][:, own], pull[:, block, own]
            if block + 1 < len(holes):
                precision = precision + self.grams[2][own][:, own]
            if (earlier := places.get(block - 1)) is not None:
                link = self.link[own][:, earlier]
                precision, wanted = precision - link @ gains[block - 1], wanted - found[:, block - 1, earlier] @ link.T
            factor = torch.linalg.cholesky(precision)
            found[:, block, own] = torch.cholesky_solve(wanted.T, factor).T
            if (following := places.get(block + 1)) is not None:
                gains[block] = torch.cholesky_solve(self.link[following][:, own].T, factor)
        for block in reversed(gains):
            found[:, block, places[block]] -= found[:, block + 1, places[block + 1]] @ gains[block].T
        return found
