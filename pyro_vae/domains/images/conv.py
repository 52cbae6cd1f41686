"""The convolutional network."""

from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...limits import MAX_LAYERS, integer
from ...nets.base import Net, Shape
from ...nets.dense import ResMLP
from ...nets.grid import Convolution
from ...registry import register_net
from .codec import grid_layers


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

    Each stage halves height and width until neither is above 7. A `resmlp` joins the last to the vector. With
    latents on a grid, each cell instead has a patch of the image, and `blocks` of `width` channels work on those.

    Args:
        channels: The channels of the first stage. The second and third double them.
        blocks: The number of residual blocks in each stage.
        width: The width of the `resmlp`.
        dropout: The dropout of the `resmlp`.
        colours: With a grid, the channels of the data's images.
    """

    def __init__(
        self,
        in_shape: Shape,
        out_shape: Shape,
        channels: int = 16,
        blocks: int = 1,
        width: int = 256,
        dropout: float = 0.0,
        grid: Shape = (),
        colours: int | None = None,
    ):
        super().__init__(in_shape, out_shape)
        channels, blocks = integer("channels", channels), integer("blocks", blocks, 0, MAX_LAYERS)
        vector, image = sorted((self.in_shape, self.out_shape), key=len)
        if len(vector) != 1 or len(image) not in (2, 3):
            raise ValueError(
                "net='conv' needs shape=(channels, height, width) or (height, width), "
                f"but was asked to map {in_shape} to {out_shape}: use net='resmlp' for other data"
            )
        stages = [(1, *image)[-3:]]
        if grid:
            sizes = integer("colours", colours), integer("width", width), blocks, dropout
            self.layers = nn.Sequential(*grid_layers(stages[0], vector[0], grid, image == self.in_shape, *sizes))
            return
        while len(stages) == 1 or max(stages[-1][1:]) > 7:
            stages.append((channels << min(len(stages) - 1, 2), *((side + 1) // 2 for side in stages[-1][1:])))

        layers: list[nn.Module]
        if image == self.in_shape:
            layers = [nn.Unflatten(1, stages[0])]
            for fine, coarse in pairwise(stages):
                layers += [Convolution(fine[0], coarse[0], 2), *(ConvBlock(coarse[0]) for _ in range(blocks))]
            layers += [nn.Flatten(), *ResMLP(stages[-1], vector, width, 1, dropout=dropout).layers]
        else:
            layers = [*ResMLP(vector, stages[-1], width, 1, dropout=dropout).layers, nn.Unflatten(1, stages[-1])]
            for coarse, fine in pairwise(reversed(stages)):
                layers += [*(ConvBlock(coarse[0]) for _ in range(blocks)), Upsample(coarse[0], fine)]
        self.layers = nn.Sequential(*layers)

    @staticmethod
    def defaults(shape: Shape, grid: Shape) -> dict[str, Any]:
        return {"width": 96, "blocks": 2, "colours": (1, *shape)[-3] if len(shape) > 1 else 1} if grid else {}
