"""What the built-in networks share."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from ..runtime import uses_bf16, uses_dropout

Shape = tuple[int, ...]


def dropped(h: Tensor, chance: float, module: nn.Module) -> Tensor:
    """Only `fit` and `loss` drop units. A module starts in train mode, and NUTS needs a fixed density."""
    return F.dropout(h, chance, module.training and uses_dropout.get())


class Net(nn.Module):
    """Runs `layers` on any leading axes, in bf16 when `fit` asks for it, and returns the input's dtype."""

    layers: nn.Sequential

    def __init__(self, in_shape: Shape, out_shape: Shape):
        super().__init__()
        self.in_shape, self.out_shape = tuple(in_shape), tuple(out_shape)
        self.inputs, self.outputs = math.prod(in_shape), math.prod(out_shape)

    def forward(self, x: Tensor) -> Tensor:
        h = x.reshape(-1, self.inputs)
        h = self.layers(h.bfloat16() if uses_bf16.get() else h)
        return h.reshape(*x.shape[: -len(self.in_shape)], *self.out_shape).to(x.dtype)
