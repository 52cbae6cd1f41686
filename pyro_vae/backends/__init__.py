"""Faster ways to run a function of tensors. None knows what the function computes."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .base import Backend
from .compiled import Compiled
from .cuda import CudaGraphs
from .replay import FixedMemory

__all__ = ["Backend", "choose"]


def choose(device: torch.device, state: Callable[[], Iterable[Tensor]], compiles: bool) -> Backend:
    """The back end for a device."""
    return (CudaGraphs if device.type == "cuda" else Compiled if compiles else FixedMemory)(state, compiles)
