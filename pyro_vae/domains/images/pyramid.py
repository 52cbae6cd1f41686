"""A prior for latents on a grid, which settles the coarse picture first."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Distribution, Transform, constraints
from zuko.distributions import DiagNormal, NormalizingFlow
from zuko.flows import Flow
from zuko.transforms import MonotonicAffineTransform
from zuko.utils import broadcast

from ...distributions import flows
from ...limits import MAX_LAYERS, integer
from ...nets import Net
from ...nets.grid import Convolution, GridBlock, Places
from ...parts.network import ContextPart, Shape
from ...parts.scaling import soften
from ...priors.outline import Outline, OutlineFirst
from ...registry import register_prior
from ...runtime import uses_bf16

CONTEXT = 64  #: how many numbers about its surroundings a cell's flow gets
LIMIT = 3  #: the flows' networks see no larger value. Without it some draws grow to infinity


@register_prior("pyramid")
class Pyramid(ContextPart):
    """A flow over the Haar wavelets of a grid, from its average to its finest details.

    The grid is halved while both sides are even, and what is left gets a `maf`. So does a vector. An outline
    comes before all that: it has a `maf` too, and gives a sketch that each level sees and corrects.

    Args:
        width: The channels of the network that reads each coarser grid, and the hidden units of each cell's flow.
        blocks: That network's residual blocks.
        transforms: The autoregressive transforms of each flow.
        dropout: The chance that `fit` drops a unit inside a block.
    """

    zeros: Tensor

    def __init__(
        self,
        latent: int,
        width: int = 96,
        blocks: int = 1,
        transforms: int = 2,
        dropout: float = 0.0,
        context: int = 0,
        grid: Shape = (),
        outline: int = 0,
    ):
        super().__init__(context)
        self.grid = channels, rows, columns = grid or (latent, 1, 1)
        width, blocks = integer("width", width), integer("blocks", blocks, 0, MAX_LAYERS)
        self.outline = Outline(outline, grid, context, min(256, 4 * width), dropout) if outline else None
        sketched = 4 * channels * bool(outline)  # the sketch's means and details
        self.levels = nn.ModuleList()  # from fine to coarse
        while rows % 2 == columns % 2 == 0:
            rows, columns = rows // 2, columns // 2
            self.levels.append(Level((channels, rows, columns), context + sketched, width, blocks, transforms, dropout))
        self.top_shape = (channels, rows, columns)
        integer(
            "the number of latents that are left when the grid's sides are odd",
            math.prod(self.top_shape),
            1,
            flows.MAX_FLOW_LATENT,
        )
        self.top = _tame_flow(math.prod(self.top_shape), transforms, width, context)
        self.register_buffer("zeros", torch.zeros(latent), persistent=False)

    def training_defaults(self, rows: int) -> dict[str, Any]:
        return {"batch_size": 64, "steps": 3000} if self.levels else {}

    def forward(self, y: Tensor | None = None) -> Distribution:
        y = self.scaled(y)
        zeros = self.zeros.expand(*(() if y is None else y.shape[:-1]), -1)
        transform = (
            _ToNoise(self, None, y) if self.outline is None else OutlineFirst(self.outline, y, partial(_ToNoise, self))
        )
        return NormalizingFlow(transform, DiagNormal(zeros, zeros + 1))


class Level(Net):
    """The three details of each cell of a coarser grid, given that grid.

    Cells take turns like the squares of a chessboard: the second half also sees the details of the first.
    """

    first: Tensor

    def __init__(self, coarse: Shape, context: int, width: int, blocks: int, transforms: int, dropout: float):
        super().__init__(coarse, (3 * coarse[0], *coarse[1:]))
        rows, columns = torch.meshgrid(torch.arange(coarse[1]), torch.arange(coarse[2]), indexing="ij")
        self.register_buffer("first", (rows + columns) % 2 == 0, persistent=False)
        size = 3 if max(coarse[1:]) > 1 else 1  # a single cell has no neighbours
        self.look = nn.Sequential(Convolution(coarse[0] + context, width, size=size), Places(width, coarse[1:]))
        self.look_beside = Convolution(3 * coarse[0], width, size=size)
        self.trunk = nn.Sequential(*(GridBlock(width, dropout, size) for _ in range(blocks)))
        self.head = nn.Sequential(
            nn.SiLU(), Convolution(width, width, size=1), nn.SiLU(), Convolution(width, CONTEXT, size=1)
        )
        self.flow = _tame_flow(3 * coarse[0], transforms, width, CONTEXT)

    def read(self, coarse: Tensor, sketch: Tensor | None, y: Tensor | None) -> Tensor:
        """What the coarser grid, and the sketch at this level, say about each cell."""
        h = soften(coarse)  # or one large draw could make the next level's larger still
        h = h if sketch is None else torch.cat([h, sketch], 1)
        if y is not None:
            h = torch.cat([h, y[:, :, None, None].expand(-1, -1, *h.shape[2:])], 1)
        return self.trunk(self.look(h.bfloat16() if uses_bf16.get() else h))

    def transform(self, read: Tensor, details: Tensor) -> Transform:
        """From each cell's details, channels last, to noise. It reads only the details of the first half."""
        beside = self.look_beside((soften(details) * self.first).to(read.dtype)) * ~self.first
        context = self.head(read + beside).to(details.dtype).permute(0, 2, 3, 1)
        return flows.with_fast_sampling(self.flow, context, LIMIT).transform


def _tame_flow(size: int, transforms: int, width: int, context: int) -> Flow:
    flow = flows.autoregressive(size, transforms, (width,), context=context)
    for transform in flow.transform.transforms:
        transform.univariate = _TameAffine
    return flow


class _TameAffine(MonotonicAffineTransform):
    """Widens a draw by less than e^½. Without a bound, some draws run away into saturated colours."""

    log_scale: Tensor

    def __init__(self, shift: Tensor, scale: Tensor):
        super().__init__(shift, scale)
        self.log_scale = F.softplus(self.log_scale + 0.5, beta=2) - 0.5
        self.scale = self.log_scale.exp()


class _ToNoise(Transform):
    """From latents to noise, which has the top's numbers and then each level's from coarse to fine.

    With a sketch, the latents count by their difference from that.
    """

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, prior: Pyramid, sketch: Tensor | None, y: Tensor | None):
        super().__init__()
        self.prior, self.y = prior, y
        self.offset = None if sketch is None else sketch.flatten(1)
        self.sketches: list[Tensor | None] = []  # for each level
        for _ in prior.levels:
            halves = None if sketch is None else _halve(sketch)
            sketch = halves and halves[0]
            self.sketches.append(halves and torch.cat(halves, 1))

    def _rows(self, value: Tensor) -> tuple[Tensor, Tensor | None, tuple[int, ...]]:
        """The value and the context with one leading axis, and the axes that they had."""
        if self.y is None:
            return value.reshape(-1, value.shape[-1]), None, value.shape[:-1]
        value, y = broadcast(value, self.y, ignore=1)
        return value.reshape(-1, value.shape[-1]), y.reshape(-1, y.shape[-1]), value.shape[:-1]

    def call_and_ladj(self, z: Tensor) -> tuple[Tensor, Tensor]:
        z, y, leading = self._rows(z)
        z = z if self.offset is None else z - self.offset
        coarse, pieces, ladj = z.reshape(-1, *self.prior.grid), [], 0
        level: Any
        for level, sketch in zip(self.prior.levels, self.sketches, strict=True):
            coarse, details = _halve(coarse)
            noise, change = level.transform(level.read(coarse, sketch, y), details).call_and_ladj(
                details.permute(0, 2, 3, 1)
            )
            pieces.append(noise.flatten(1))
            ladj = ladj + change.sum((1, 2)) - coarse[0].numel() * math.log(2)
        noise, change = flows.with_fast_sampling(self.prior.top, y, LIMIT).transform.call_and_ladj(coarse.flatten(1))
        return torch.cat([noise, *pieces[::-1]], 1).reshape(*leading, -1), (ladj + change).reshape(leading)

    def _call(self, z: Tensor) -> Tensor:
        return self.call_and_ladj(z)[0]

    def log_abs_det_jacobian(self, z: Tensor, noise: Tensor) -> Tensor:
        return self.call_and_ladj(z)[1]

    def _inverse(self, noise: Tensor) -> Tensor:
        noise, y, leading = self._rows(noise)
        used = math.prod(self.prior.top_shape)
        coarse = (
            flows.with_fast_sampling(self.prior.top, y, LIMIT)
            .transform.inv(noise[:, :used])
            .reshape(-1, *self.prior.top_shape)
        )
        level: Any
        for level, sketch in list(zip(self.prior.levels, self.sketches, strict=True))[::-1]:
            own = noise[:, used : 4 * used].reshape(-1, *level.out_shape[1:], level.out_shape[0])
            read, details = level.read(coarse, sketch, y), torch.zeros_like(own).permute(0, 3, 1, 2)
            for _ in range(2):  # the first half comes out the same both times
                details = level.transform(read, details).inv(own).permute(0, 3, 1, 2)
            coarse, used = _double(coarse, details), 4 * used
        z = coarse.reshape(*leading, -1)
        return z if self.offset is None else z + self.offset


def _mix(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
    """The orthonormal Haar transform of the four cells of a square. It is its own inverse."""
    return [(a + b + c + d) / 2, (a - b + c - d) / 2, (a + b - c - d) / 2, (a - b - c + d) / 2]


def _halve(grid: Tensor) -> tuple[Tensor, Tensor]:
    """The means of the squares, and their three details as channels."""
    total, *details = _mix(*F.pixel_unshuffle(grid, 2).unflatten(1, (-1, 4)).unbind(2))
    return total / 2, torch.cat(details, 1)


def _double(coarse: Tensor, details: Tensor) -> Tensor:
    return F.pixel_shuffle(torch.stack(_mix(2 * coarse, *details.chunk(3, 1)), 2).flatten(1, 2), 2)
