"""Distributions over grids, as distributions over vectors."""

import math
from typing import Any

from torch import Size, Tensor
from torch.distributions import Distribution, constraints

from .adapter import support
from .helpers import mean


def flattened(distribution: Distribution, grid: tuple[int, ...]) -> Distribution:
    """The distribution of the cells in a row, if it is one over this grid. Any other is left as it is."""
    return _Flattened(distribution) if grid and distribution.event_shape == grid else distribution


class _Flattened(Distribution):
    arg_constraints: dict = {}  # noqa: RUF012

    def __init__(self, on_grid: Distribution):
        super().__init__(on_grid.batch_shape, Size([math.prod(on_grid.event_shape)]), validate_args=False)
        self.on_grid, self.has_rsample = on_grid, on_grid.has_rsample

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(support(self.on_grid), 1)

    @property
    def mean(self) -> Tensor:
        return mean(self.on_grid).flatten(-3)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.on_grid.sample(Size(sample_shape)).flatten(-3)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.on_grid.rsample(Size(sample_shape)).flatten(-3)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.on_grid.log_prob(value.unflatten(-1, self.on_grid.event_shape))
