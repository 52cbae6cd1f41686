"""The networks inside the built-in encoders and decoders: `net(in_shape, out_shape)`."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .limits import MAX_LAYERS, integer, number, reserve, sizes
from .registry import BuiltIn, register_net
from .runtime import in_bf16, in_verb

Shape = tuple[int, ...]


class Net(BuiltIn):
    """Runs `layers` on any leading axes, in bf16 when `fit` asks for it, and returns the input's dtype."""

    layers: nn.Sequential

    def __init__(self, in_shape: Shape, out_shape: Shape):
        super().__init__()
        self.in_shape, self.out_shape = tuple(in_shape), tuple(out_shape)
        self.inputs, self.outputs = math.prod(in_shape), math.prod(out_shape)

    def forward(self, x: Tensor) -> Tensor:
        h = x.reshape(-1, self.inputs)
        h = self.layers(h.bfloat16() if in_bf16.get() else h)
        return h.reshape(*x.shape[: -len(self.in_shape)], *self.out_shape).to(x.dtype)


class Linear(nn.Linear):
    """A linear layer that computes in its input's dtype."""

    def __init__(self, inputs: int, outputs: int):
        reserve(inputs * outputs)
        super().__init__(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))


def _width(shape: Shape) -> int:
    return 64 if math.prod(shape) <= 32 else 128 if math.prod(shape) <= 256 else 256


@register_net("mlp")
class MLP(Net):
    """Linear layers with ReLU between them.

    Args:
        hidden: The width of each hidden layer. With none, the network is linear.
    """

    def __init__(self, in_shape: Shape, out_shape: Shape, hidden: Sequence[int] = (512, 512)):
        super().__init__(in_shape, out_shape)
        widths = (self.inputs, *sizes("hidden", hidden), self.outputs)
        layers = [layer for pair in pairwise(widths) for layer in (Linear(*pair), nn.ReLU())]
        self.layers = nn.Sequential(*layers[:-1])

    @staticmethod
    def defaults(shape: Shape) -> dict[str, Any]:
        return {"hidden": (2 * _width(shape),) * 2}


class GatedBlock(nn.Module):
    """h + W(silu(a) · b), where a and b are linear in the normalised h (SwiGLU; Shazeer, 2020)."""

    def __init__(self, width: int, inner: int, dropout: float):
        super().__init__()
        self.dropout = number("dropout", dropout, zero=True)
        self.gate, self.value, self.out = Linear(width, inner), Linear(width, inner), Linear(inner, width)

    def forward(self, h: Tensor) -> Tensor:
        normed = F.layer_norm(h, (self.gate.in_features,))
        inner = F.silu(self.gate(normed)) * self.value(normed)
        # Only `fit` drops units. A module is in train mode by default, and NUTS needs a density that stays put.
        return h + self.out(F.dropout(inner, self.dropout, self.training and in_verb.get()))


@register_net("resmlp")
class ResMLP(Net):
    """Gated residual blocks between two linear layers.

    Args:
        width: The width of the residual stream.
        blocks: The number of blocks.
        expansion: How many times wider a block is inside.
        dropout: The chance that `fit` drops a unit inside a block.
    """

    def __init__(
        self,
        in_shape: Shape,
        out_shape: Shape,
        width: int = 256,
        blocks: int = 2,
        expansion: int = 1,
        dropout: float = 0.0,
    ):
        super().__init__(in_shape, out_shape)
        width = integer("width", width)
        inner = width * integer("expansion", expansion)
        self.layers = nn.Sequential(
            Linear(self.inputs, width),
            *(GatedBlock(width, inner, dropout) for _ in range(integer("blocks", blocks, 0, MAX_LAYERS))),
            # Many inputs let the stream grow large, and then one step can throw an encoder's scale far off.
            nn.LayerNorm(width, elementwise_affine=False) if self.inputs > min(width, 512) else nn.Identity(),
            Linear(width, self.outputs),
        )

    @staticmethod
    def defaults(shape: Shape) -> dict[str, Any]:
        # Tables seldom have many rows, and on a few hundred dropout gains nats.
        return {"width": _width(shape)} | ({"blocks": 1, "dropout": 0.3} if len(shape) == 1 else {})


class Convolution(nn.Conv2d):
    """A 3×3 convolution that computes in its input's dtype."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1):
        reserve(9 * inputs * outputs)
        super().__init__(inputs, outputs, 3, stride, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        if x.dtype == torch.bfloat16 or not x.is_cuda:  # cuDNN's float32 kernels are faster with channels first
            x = x.contiguous(memory_format=torch.channels_last)
        return self._conv_forward(x, self.weight.to(x.dtype), self.bias.to(x.dtype))


class ConvBlock(nn.Module):
    """h + conv(silu(conv(silu(h)))), which starts as the identity and so needs no normalisation."""

    def __init__(self, channels: int):
        super().__init__()
        self.first, self.second = Convolution(channels, channels), Convolution(channels, channels)
        nn.init.zeros_(self.second.weight)

    def forward(self, h: Tensor) -> Tensor:
        return h + self.second(F.silu(self.first(F.silu(h))))


class Upsample(nn.Module):
    """Doubles height and width by a sub-pixel convolution, and crops to an odd size if asked."""

    def __init__(self, inputs: int, shape: Shape):
        super().__init__()
        self.convolution = Convolution(inputs, 4 * shape[0])
        self.height, self.width = shape[1:]

    def forward(self, h: Tensor) -> Tensor:
        return F.pixel_shuffle(self.convolution(h), 2)[..., : self.height, : self.width]


@register_net("conv")
class Conv(Net):
    """Residual convolutions from an image to a vector, or from a vector to an image, of any size.

    Each stage halves height and width until neither is above 7. A `resmlp` joins that grid to the vector.

    Args:
        channels: The channels of the first stage. The second and third double them.
        blocks: The number of residual blocks in each stage.
        width: The width of the `resmlp`.
        dropout: The dropout of the `resmlp`.
    """

    def __init__(
        self,
        in_shape: Shape,
        out_shape: Shape,
        channels: int = 16,
        blocks: int = 1,
        width: int = 256,
        dropout: float = 0.0,
    ):
        super().__init__(in_shape, out_shape)
        channels, blocks = integer("channels", channels), integer("blocks", blocks, 0, MAX_LAYERS)
        vector, image = sorted((self.in_shape, self.out_shape), key=len)
        if len(vector) != 1 or len(image) not in (2, 3):
            raise ValueError(
                "net='conv' needs shape=(channels, height, width) or (height, width), "
                f"but was asked to map {in_shape} to {out_shape}: use net='resmlp' for other data"
            )
        grids = [(1, *image)[-3:]]
        while len(grids) == 1 or max(grids[-1][1:]) > 7:
            grids.append((channels << min(len(grids) - 1, 2), *((side + 1) // 2 for side in grids[-1][1:])))

        layers: list[nn.Module]
        if image == self.in_shape:
            layers = [nn.Unflatten(1, grids[0])]
            for fine, coarse in pairwise(grids):
                layers += [Convolution(fine[0], coarse[0], 2), *(ConvBlock(coarse[0]) for _ in range(blocks))]
            layers += [nn.Flatten(), *ResMLP(grids[-1], vector, width, 1, dropout=dropout).layers]
        else:
            layers = [*ResMLP(vector, grids[-1], width, 1, dropout=dropout).layers, nn.Unflatten(1, grids[-1])]
            for coarse, fine in pairwise(reversed(grids)):
                layers += [*(ConvBlock(coarse[0]) for _ in range(blocks)), Upsample(coarse[0], fine)]
        self.layers = nn.Sequential(*layers)
