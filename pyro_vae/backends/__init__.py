"""Faster ways to run a function of tensors. None knows what the function computes."""

from collections.abc import Collection

from torch import nn

from ..runtime import first_tensor
from .base import Backend
from .cuda import CudaGraphs
from .replay import FixedMemory

__all__ = ["Backend", "choose"]


def choose(module: nn.Module, sizes: Collection[int]) -> Backend:
    """The back end for the module's device, which records batches of these sizes."""
    return (CudaGraphs if first_tensor(module).is_cuda else FixedMemory)(module, sizes)
