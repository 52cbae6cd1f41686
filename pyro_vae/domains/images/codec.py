"""Layers between an image and a grid, which keep the place of every patch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...limits import integer
from ...nets.base import Shape
from ...nets.grid import Convolution, GridBlock, Places

MAX_PATCH = 2**16
FREQUENCIES = 8  #: along each side of a patch. Its few latents could say nothing of finer ones
NOISE = 0.07  #: the error, in units of the pixels' spread, for which the first posteriors are made


def find_waves(planes: int, colours: int, patch: Shape) -> tuple[Tensor, Tensor]:
    """A cosine basis for patches, as in JPEG, and the usual size of each wave in a photograph of unit variance.

    Pixels are so alike that a network would learn the fine waves last and slowly. Divided by their sizes, it learns
    all at one pace. The waves of the first planes, which are the `colours`, come first, from the largest down.
    """

    def cosines(count: int, most: int = FREQUENCIES) -> Tensor:
        steps = torch.arange(count, dtype=torch.float64)
        return F.normalize((steps[:most, None] * (steps + 0.5) * math.pi / count).cos(), dim=1)

    mixing = torch.block_diag(cosines(colours, colours), torch.eye(planes - colours))
    waves = torch.kron(mixing, torch.kron(cosines(patch[0]), cosines(patch[1])))
    frequency = torch.cartesian_prod(*(torch.arange(min(side, FREQUENCIES)).double() for side in patch)).norm(dim=1)
    # Brightness varies most, and hue little.
    strength = torch.tensor([colours**0.5, *[0.22 * colours**0.5] * (colours - 1), *[1.0] * (planes - colours)])
    sizes = torch.kron(strength.double(), (0.8 * math.prod(patch) ** 0.5 / (1 + 1.4 * frequency) ** 1.8).clamp(min=0.1))
    count = colours * len(frequency)
    order = torch.cat([(-sizes[:count]).round(decimals=9).argsort(stable=True), torch.arange(count, len(sizes))])
    return waves[order].float(), sizes[order].float()


class Patches(nn.Module):
    """Cuts an image into one patch for each cell of a grid, whose `waves` become that cell's channels."""

    waves: Tensor
    sizes: Tensor

    def __init__(self, image: Shape, size: Shape, colours: int):
        super().__init__()
        self.image, self.size = image, size
        self.patch = tuple(math.ceil(side / cells) for side, cells in zip(image[1:], size, strict=True))
        integer("the numbers in the patch of one cell of the grid", image[0] * math.prod(self.patch), 1, MAX_PATCH)
        for name, value in zip(("waves", "sizes"), find_waves(image[0], colours, self.patch), strict=True):
            self.register_buffer(name, value, persistent=False)
        self.channels = len(self.waves)

    def forward(self, x: Tensor) -> Tensor:
        (rows, columns), (high, wide) = self.size, self.patch
        x = F.pad(x.reshape(-1, *self.image), (0, columns * wide - self.image[2], 0, rows * high - self.image[1]))
        x = x.reshape(-1, self.image[0], rows, high, columns, wide).permute(0, 2, 4, 1, 3, 5)
        x = F.linear(
            x.reshape(-1, rows, columns, self.image[0] * high * wide), (self.waves / self.sizes[:, None]).to(x.dtype)
        )
        return x.permute(0, 3, 1, 2)


class Unpatch(Patches):
    """The inverse of `Patches`."""

    def forward(self, h: Tensor) -> Tensor:
        (rows, columns), (high, wide) = self.size, self.patch
        h = F.linear(h.permute(0, 2, 3, 1), (self.waves.T * self.sizes).to(h.dtype))
        h = h.reshape(-1, rows, columns, self.image[0], high, wide).permute(0, 3, 1, 4, 2, 5)
        return h.reshape(-1, self.image[0], rows * high, columns * wide)[..., : self.image[1], : self.image[2]]


class ToGrid(nn.Module):
    """Lays a vector of latents out as their grid. What follows them, a context, becomes constant channels."""

    def __init__(self, grid: Shape):
        super().__init__()
        self.grid = grid

    def forward(self, h: Tensor) -> Tensor:
        count = math.prod(self.grid)
        context = h[:, count:, None, None].expand(-1, -1, *self.grid[1:])
        return torch.cat([h[:, :count].reshape(-1, *self.grid), context], 1)


class FromGrid(nn.Module):
    """The first numbers of a grid, channel by channel."""

    def __init__(self, count: int):
        super().__init__()
        self.count = count

    def forward(self, h: Tensor) -> Tensor:
        return h.flatten(1)[:, : self.count]


@torch.no_grad()
def grid_layers(
    image: Shape, vector: int, grid: Shape, encodes: bool, colours: int, width: int, blocks: int, dropout: float
) -> list[nn.Module]:
    """The layers from an image to a vector that is some channels of the grid, or back. All work at the grid's size.

    They start as a plain codec, in which each latent channel is one of the largest waves. That takes a built-in part's
    outputs to begin with its centres and, in an encoder, to go on with their log-scales.
    """
    size, colours = grid[1:], min(colours, image[0])
    trunk = [Places(width, size), *(GridBlock(width, dropout) for _ in range(blocks))]
    patches = (Patches if encodes else Unpatch)(image, size, colours)
    kept = min(grid[0], width, colours * patches.channels // image[0])
    layers: list[nn.Module]
    if encodes:
        first, last = (
            Convolution(patches.channels, width, size=1),
            Convolution(width, math.ceil(vector / math.prod(size))),
        )
        layers = [patches, first, *trunk, last, FromGrid(vector)]
    else:
        first, last = (
            Convolution(grid[0] + vector - math.prod(grid), width),
            Convolution(width, patches.channels, size=1),
        )
        layers = [ToGrid(grid), first, *trunk, last, patches]
    last.weight *= 0.1
    for layer in (first, last):
        middle = layer.kernel_size[0] // 2
        layer.weight[:kept] = 0
        layer.weight[:kept, :kept, middle, middle] = torch.eye(kept)
        layer.get_parameter("bias").zero_()
    if encodes:
        log_scales = last.get_parameter("bias")[grid[0] : grid[0] + kept]
        log_scales += 1 + (NOISE / patches.sizes[: len(log_scales)]).log()
    return layers
