"""The change between the data's own units and numbers that suit a network."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..limits import reserve
from ..registry import BuiltIn


class Scaler(BuiltIn):
    """Centres and scales each column of a table, or each channel of an image.

    The centre is the sum of two numbers and is subtracted in the data's own precision, so that a float32
    model still tells consecutive timestamps apart. Before `initialize` it changes nothing.
    """

    center: Tensor
    remainder: Tensor
    scale: Tensor
    step: Tensor  #: the smallest gap between two values, in scaled units

    def __init__(self, shape: tuple[int, ...]):
        super().__init__()
        groups = 1 if len(shape) == 2 else shape[0]
        reserve(groups)
        for name, value in {"center": 0.0, "remainder": 0.0, "scale": 1.0, "step": 0.0}.items():
            self.register_buffer(name, torch.full((groups, *[1] * (len(shape) - 1)), value))
        self.wide = False  # whether values need float64 to be told apart
        self.register_load_state_dict_post_hook(_note_width)

    @torch.no_grad()
    def initialize(self, x: Tensor) -> None:
        groups = len(self.center)
        values = x.reshape(len(x), groups, -1).transpose(0, 1).reshape(groups, -1)
        if x.ndim > 2:  # pixels abound; a prime stride does not favour any position
            values = values[:, :: 31 if values.shape[1] > 2**20 else 1]
        center, scale, step = (
            torch.from_numpy(statistic).reshape(self.center.shape)
            for statistic in _statistics(values.cpu().double().numpy())
        )
        self.center.copy_(center)
        self.remainder.copy_(center - center.to(self.center.dtype))
        self.scale.copy_(scale)
        self.step.copy_(step / scale)
        self.wide = bool((center.abs() > 1e4 * scale).any())

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.center).to(self.scale.dtype)
        return (x - self.remainder if self.wide else x) / self.scale

    def restore(self, u: Tensor) -> Tensor:
        """The inverse of `forward`. It gives float64 if float32 would lose the data's variation."""
        if self.wide:
            return (u * self.scale + self.remainder).double() + self.center
        return u * self.scale + self.center


def _note_width(scaler: Scaler, _: Any) -> None:
    scaler.wide = bool((scaler.center.double().abs() > 1e4 * scaler.scale).any())


def _statistics(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centre, scale and resolution of each row of `values`. All three follow a change of units."""
    values = np.sort(values)  # NaN goes last
    values[np.isnan(values[:, 0]), 0] = 0
    count = (~np.isnan(values)).sum(1, keepdims=True)
    gaps = np.diff(values)
    step = np.where(gaps > 0, gaps, math.inf).min(1, initial=math.inf)
    step = np.where(np.isfinite(step), step, np.where(values[:, 0] == 0, 1, abs(values[:, 0])))

    # The outer twentieths are pulled in, so that a heavy tail does not squash the bulk of a column.
    low, high = (np.take_along_axis(values, k, 1) for k in (count // 20, count - 1 - count // 20))
    bulk = np.where(low < high, values.clip(low, high), values)
    return np.nanmean(bulk, 1), np.maximum(np.nanstd(bulk, 1), step), step


def soften(u: Tensor) -> Tensor:
    """Leave scaled values within ±4 alone, and let those beyond grow only as a logarithm."""
    inner = u.clamp(-4, 4)
    return inner + u.sign() * ((u - inner).abs() + 1).log()
