"""What the built-in encoders share."""

import torch
from torch import Tensor

from ..distributions import bound
from ..parts.network import NetFactory, NetworkPart, Shape
from ..parts.scaling import Scaler, soften


class Encoder(NetworkPart):
    """Maps rows to a Gaussian's mean and scale, and to `extra` more numbers for a subclass to use."""

    def __init__(self, shape: Shape, latent: int, extra: int, net: NetFactory, context: int, missing: bool):
        # With missing values the network also sees which cells are absent, as more columns or channels.
        grid = (1, *shape) if missing and len(shape) == 2 else shape
        super().__init__(net, (grid[0] * (1 + missing), *grid[1:]), (2 * latent + extra,), context)
        self.shape, self.grid, self.missing = shape, grid, missing
        self.split = (latent, latent, extra)
        self.scaler = Scaler(shape)

    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        super().initialize(x, y)
        self.scaler.initialize(x)

    def misfits(self, x: Tensor) -> list[int]:
        return self.scaler.misfits(x)

    def encode(self, x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        h = self.scaler(x)
        if len(self.shape) == 1:
            h = soften(h)
        if self.missing:
            h = h.reshape(*h.shape[: -len(self.shape)], *self.grid)
            absent = h.isnan()
            h = torch.cat([h.masked_fill(absent, 0), absent.to(h.dtype)], -len(self.grid))
        loc, log_scale, extra = self.run(h, y).split(self.split, -1)
        return loc, (bound(log_scale + 2, 6) - 3).exp(), extra  # from e⁻⁹ to e³, and about e⁻¹ at first
