"""Rows as the model takes them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .ragged import resized


def move(tensor: Tensor, device: torch.device) -> Tensor:
    tensor = tensor.float() if device.type == "mps" and tensor.dtype != torch.uint8 else tensor  # it has no float64
    return tensor.to(device, non_blocking=device.type == "cuda")


class Batch(NamedTuple):
    """Rows `x` of the model's shape and, for a conditional model, their labels or contexts `y`."""

    x: Tensor
    y: Tensor | None = None

    def to(self, device: torch.device) -> Batch:
        return Batch(move(self.x, device), None if self.y is None else move(self.y, device))

    def tensors(self) -> tuple[Tensor, ...]:
        """`x`, and `y` if there is one, each contiguous."""
        return tuple(tensor.contiguous() for tensor in self if tensor is not None)

    def pick(self, index: Any) -> Batch:
        return Batch(self.x[index], None if self.y is None else self.y[index])

    @staticmethod
    def join(batches: list[Batch]) -> Batch:
        ys = [batch.y for batch in batches if batch.y is not None]
        steps = max(batch.x.shape[1] for batch in batches)  # only ragged rows differ in it
        return Batch(torch.cat([resized(batch.x, steps) for batch in batches]), torch.cat(ys) if ys else None)
