"""The change between the data's own units and numbers that suit a network."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..limits import reserve

FAR = 30  #: data whose centre or spread is this many times the scale lies outside what a model can learn


class Scaler(nn.Module):
    """Centres and scales each column of a table, or each channel of an image.

    The centre is the sum of two numbers and is subtracted in the data's own precision, so that a float32
    model still tells consecutive timestamps apart. Before `initialize` it changes nothing.
    """

    center: Tensor
    remainder: Tensor
    scale: Tensor
    step: Tensor  #: the gap between neighbouring values, in scaled units

    def __init__(self, shape: tuple[int, ...]):
        super().__init__()
        groups = 1 if len(shape) == 2 else shape[0]
        reserve(groups)
        for name, value in {"center": 0.0, "remainder": 0.0, "scale": 1.0, "step": 0.0}.items():
            self.register_buffer(name, torch.full((groups, *[1] * (len(shape) - 1)), value))
        self.needs_float64 = False  # to tell the values apart
        self.register_load_state_dict_post_hook(_note_precision)

    @torch.no_grad()
    def initialize(self, x: Tensor, constant_scale: float = 1.0) -> Tensor:
        """Set the scales from rows, and return which columns are constant.

        A constant has no spread, so its scale is `constant_scale` times its size, or 1 if it is zero.
        """
        found = self._measure(x)
        center = np.nan_to_num(found.center)
        constant = found.spread == 0
        scale = np.where(constant, np.where(center == 0, 1, constant_scale * abs(center)), found.spread)
        exact = torch.from_numpy(center).reshape(self.center.shape)
        self.center.copy_(exact)
        self.remainder.copy_(exact - exact.to(self.center.dtype))
        self.scale.copy_(torch.from_numpy(scale).reshape(exact.shape))
        self.step.copy_(torch.from_numpy(np.where(constant, 1, found.step / scale)).reshape(exact.shape))
        _note_precision(self)
        return torch.from_numpy(constant).reshape(exact.shape)

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.center).to(self.scale.dtype)
        return (x - self.remainder if self.needs_float64 else x) / self.scale

    def restore(self, u: Tensor) -> Tensor:
        """The inverse of `forward`. It gives float64 if float32 would lose the data's variation."""
        if self.needs_float64:
            return (u * self.scale + self.remainder).double() + self.center
        return u * self.scale + self.center

    def misfits(self, x: Tensor, *, strict: Tensor | None = None) -> list[int]:
        """The columns in which these rows lie far from those that set the scales.

        A network copes with a few such inputs, so it gives none unless they are most. A density does not: with
        `strict`, which marks the columns that must stay constant, each one that is too far or too wide counts.
        """
        found = self._measure(x)
        center, remainder, scale = (
            tensor.cpu().double().flatten().numpy() for tensor in (self.center, self.remainder, self.scale)
        )
        shift, spread = abs(found.center - center - remainder) / scale, found.spread / scale
        outside = (shift > FAR) | (spread > FAR)
        misfit = outside | ((spread > 0) & (spread < 0.3 / FAR))
        if misfit.mean() <= 0.5:
            moved = (shift > 0.5) | (spread > 0)
            misfit = np.zeros_like(misfit) if strict is None else outside | (moved & strict.cpu().flatten().numpy())
        return misfit.nonzero()[0].tolist()

    def in_other_units(self, x: Tensor) -> bool:
        """Whether a twentieth of these cells lie far outside the scales, or all lie within ±1 and the scales do not."""
        largest = x.nan_to_num(0).abs().max()
        shrunk = 0.1 < largest <= 1 and self.scale.min() > 8 and (x % 1 > 0).any()
        return bool(shrunk or (self(x).abs() > FAR).float().mean() > 0.05)

    def _measure(self, x: Tensor) -> _Statistics:
        groups = len(self.center)
        values = x.reshape(len(x), groups, -1).transpose(0, 1).reshape(groups, -1)
        if x.ndim > 2:  # pixels abound; a prime stride does not favour any position
            values = values[:, :: 31 if values.shape[1] > 2**20 else 1]
        return _Statistics(*np.array([_statistics(column) for column in values.cpu().double().numpy()]).T)


def _note_precision(scaler: Scaler, _: Any = None) -> None:
    scaler.needs_float64 = bool((scaler.center.abs() / 1e4 > scaler.scale).any())


class _Statistics(NamedTuple):
    """All three follow a change of units."""

    center: np.ndarray  #: NaN for a column without values
    spread: np.ndarray  #: 0 for a constant
    step: np.ndarray


def _statistics(column: np.ndarray) -> tuple[float, float, float]:
    values = np.sort(column[~np.isnan(column)])
    if not len(values):
        return np.nan, 0, 0
    rounding = _rounding_error(values)
    if values[-1] - values[0] <= rounding:
        return values[len(values) // 2], 0, 0
    # The outer twentieths are pulled in, so that a heavy tail does not squash the bulk of a column.
    low, high = values[len(values) // 20], values[-1 - len(values) // 20]
    bulk = values.clip(low, high) if high - low > rounding else values
    step = _step(values, rounding)
    return bulk.mean(), max(bulk.std(), step), step


def _rounding_error(values: np.ndarray) -> float:
    """How far arithmetic may have moved values that are meant to be equal. Integers are exact."""
    if (values == values.round()).all():
        return 0
    single = (values == values.astype(np.float32)).all()
    size = abs(values[len(values) // 2]) or abs(values).max()
    return float(size * (8 * np.finfo(np.float32).eps if single else 64 * np.finfo(np.float64).eps))


def _step(values: np.ndarray, rounding: float) -> float:
    """The smallest gap between common values, so that a few imputed means do not make a flag look continuous.

    The commonest value is common, and so are the next that hold nine tenths of the other rows.
    """
    starts = np.flatnonzero(np.diff(values, prepend=-np.inf) > rounding)
    if len(starts) == 1:  # they run into each other
        return rounding
    counts = np.diff(starts, append=len(values))
    others = np.sort(counts)[-2::-1]
    least = others[np.searchsorted(others.cumsum(), 0.9 * others.sum())]
    return np.diff(values[starts[counts >= least]]).min()


def soften(u: Tensor) -> Tensor:
    """Leave scaled values within ±4 alone, and let those beyond grow only as a logarithm."""
    inner = u.clamp(-4, 4)
    return inner + u.sign() * ((u - inner).abs() + 1).log()


class Proportions(nn.Module):
    """Counts as log(1 + what they would be at a common total), centred, and scaled all alike."""

    #: The common total is this share of the median. Most values then lie where the log is nearly straight, so that
    #: their expectation is the same at any depth, and only the heavy tails are bent.
    SHARE = 0.15
    total: Tensor
    center: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...]):
        super().__init__()
        reserve(math.prod(shape))
        self.axes = tuple(range(-len(shape), 0))
        for name, value in {"total": torch.ones(()), "center": torch.zeros(shape), "scale": torch.ones(())}.items():
            self.register_buffer(name, value)

    @torch.no_grad()
    def initialize(self, x: Tensor) -> None:
        self.total.copy_(self.SHARE * x.to(self.scale).sum(self.axes).median().clamp(min=10))
        logs = self._logs(x)
        self.center.copy_(logs.mean(0))
        self.scale.copy_((logs.var(0, correction=0).mean() + 1e-3).sqrt())

    def forward(self, x: Tensor) -> Tensor:
        return (self._logs(x) - self.center) / self.scale

    def misfits(self, x: Tensor) -> list[int]:
        return []  # proportions have no units

    def _logs(self, x: Tensor) -> Tensor:
        x = x.to(self.scale.dtype)
        return (x * (self.total / x.sum(self.axes, keepdim=True).clamp(min=1)) + 1).log()
