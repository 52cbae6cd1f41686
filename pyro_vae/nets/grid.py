"""Layers that work on a grid."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..limits import number, reserve
from .base import Shape, dropped


class Convolution(nn.Conv2d):
    """A convolution, by default 3×3, that computes in its input's dtype."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1, size: int = 3):
        reserve(size * size * inputs * outputs)
        super().__init__(inputs, outputs, size, stride, padding=size // 2)

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        if self.kernel_size == (1, 1):  # as a product it has far less to set up
            weight, bias = self.weight.flatten(1).to(x.dtype), self.bias.to(x.dtype)
            return F.linear(x.permute(0, 2, 3, 1).contiguous(), weight, bias).permute(0, 3, 1, 2)
        if x.dtype == torch.bfloat16 or not x.is_cuda:  # cuDNN's float32 kernels are faster with channels first
            x = x.contiguous(memory_format=torch.channels_last)
        return self._conv_forward(x, self.weight.to(x.dtype), self.bias.to(x.dtype))


class GridBlock(nn.Module):
    """Adds to each cell what a hidden layer makes of its neighbourhood. It starts as the identity."""

    def __init__(self, width: int, dropout: float = 0.0, size: int = 3):
        super().__init__()
        self.dropout = number("dropout", dropout, zero=True)
        self.look, self.out = Convolution(width, width, size=size), Convolution(width, width, size=1)
        nn.init.zeros_(self.out.weight)

    def forward(self, h: Tensor) -> Tensor:
        return h + self.out(dropped(F.silu(self.look(h)), self.dropout, self))


class Places(nn.Module):
    """Adds a learned vector for each cell of a grid, since a convolution cannot tell the sky from the ground."""

    def __init__(self, width: int, size: Shape):
        super().__init__()
        reserve(width * math.prod(size))
        self.vectors = nn.Parameter(torch.zeros(*size, width))

    def forward(self, h: Tensor) -> Tensor:
        return h + self.vectors.to(h.dtype).permute(2, 0, 1)
