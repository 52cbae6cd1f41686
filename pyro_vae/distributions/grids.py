"""Distributions over grids, as distributions over all of a model's latents."""

import math
from typing import Any

import torch
from torch import Size, Tensor
from torch.distributions import Distribution, constraints

from .adapter import support
from .helpers import from_normal, mean, to_normal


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

    def noise_maps(self) -> list[Any]:
        def flat(change: Any) -> Any:
            return change and (lambda z: change(z.unflatten(-1, self.on_grid.event_shape)).flatten(-3))

        return [flat(from_normal(self.on_grid)), flat(to_normal(self.on_grid))]


def with_outline(distribution: Distribution, outline: int, latent: int) -> Distribution:
    """A prior that knows only the grid, with standard normal latents for the outline. Any other is left as it is."""
    return (
        _BesideNormals(distribution, outline)
        if outline and distribution.event_shape == (latent - outline,)
        else distribution
    )


class _BesideNormals(Distribution):
    arg_constraints: dict = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, on_grid: Distribution, outline: int):
        self.on_grid, self.cells, self.outline = on_grid, on_grid.event_shape[0], outline
        super().__init__(on_grid.batch_shape, Size([self.cells + outline]), validate_args=False)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        z = self.on_grid.sample(Size(sample_shape))
        return torch.cat([z, z.new_empty(*z.shape[:-1], self.outline).normal_()], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        cells, rest = value.split([self.cells, self.outline], -1)
        return self.on_grid.log_prob(cells) - (rest.square() + math.log(2 * math.pi)).sum(-1) / 2

    def noise_maps(self) -> list[Any]:
        def beside(change: Any) -> Any:
            return change and (lambda z: torch.cat([change(z[..., : self.cells]), z[..., self.cells :]], -1))

        return [beside(from_normal(self.on_grid)), beside(to_normal(self.on_grid))]
