"""What the priors for a grid share, where an outline settles the picture first."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Transform, constraints
from zuko.utils import broadcast

from ..distributions import flows
from ..nets import ResMLP
from ..parts.network import Shape

SIDE = 8  #: a sketch is halved until it is no larger, or has an odd side


class Outline(nn.Module):
    """A `maf` over the outline's latents, and the sketch of the grid that they give."""

    def __init__(self, size: int, grid: Shape, context: int, width: int, dropout: float):
        super().__init__()
        self.size, self.cells, self.halvings = size, math.prod(grid), 0
        while max(grid[1:]) > SIDE and grid[1] % 2 == grid[2] % 2 == 0:
            grid, self.halvings = (grid[0], grid[1] // 2, grid[2] // 2), self.halvings + 1
        self.flow = flows.autoregressive(size, 3, (width, width), context=context)
        self.net = ResMLP((size + context,), grid, width, dropout=dropout)
        for weight in self.net.layers[-1].parameters():
            nn.init.zeros_(weight)

    def sketch(self, outline: Tensor, y: Tensor | None) -> Tensor:
        """A guess at the grid, for rows of outlines."""
        found = self.net(outline if y is None else torch.cat([outline, y], -1))
        return nn.functional.interpolate(found, scale_factor=2.0**self.halvings) if self.halvings else found


class OutlineFirst(Transform):
    """From latents to noise: the outline by its own flow, and the grid by one that is given the sketch.

    Args:
        outline: Its part of the prior.
        y: Any context.
        of_grid: From rows of sketches and of contexts, the transform of as many grids.
    """

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, outline: Outline, y: Tensor | None, of_grid: Callable[[Tensor, Tensor | None], Any]):
        super().__init__()
        self.outline, self.y, self.of_grid = outline, y, of_grid

    def _split(self, value: Tensor) -> tuple[Tensor, Tensor, Tensor | None, Any, tuple[int, ...]]:
        """Rows of the grid's part, of the outline's and of the context; the outline's transform; the leading axes."""
        value, y = (value, None) if self.y is None else broadcast(value, self.y, ignore=1)
        y = None if y is None else y.reshape(-1, y.shape[-1])
        cells, rest = value.reshape(-1, value.shape[-1]).split([self.outline.cells, self.outline.size], 1)
        return cells, rest, y, flows.with_fast_sampling(self.outline.flow, y).transform, value.shape[:-1]

    def call_and_ladj(self, z: Tensor) -> tuple[Tensor, Tensor]:
        cells, outline, y, own, leading = self._split(z)
        first, change = own.call_and_ladj(outline)
        second, more = self.of_grid(self.outline.sketch(outline, y), y).call_and_ladj(cells)
        return torch.cat([second, first], 1).reshape(*leading, -1), (change + more).reshape(leading)

    def log_abs_det_jacobian(self, z: Tensor, noise: Tensor) -> Tensor:
        return self.call_and_ladj(z)[1]

    def _call(self, z: Tensor) -> Tensor:
        cells, outline, y, own, leading = self._split(z)
        return torch.cat([self.of_grid(self.outline.sketch(outline, y), y)(cells), own(outline)], 1).reshape(
            *leading, -1
        )

    def _inverse(self, noise: Tensor) -> Tensor:
        cells, rest, y, own, leading = self._split(noise)
        outline = own.inv(rest)
        return torch.cat([self.of_grid(self.outline.sketch(outline, y), y).inv(cells), outline], 1).reshape(
            *leading, -1
        )
