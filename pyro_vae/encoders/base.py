"""What the built-in encoders share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..distributions import bound
from ..limits import reserve
from ..parts.network import NetFactory, NetworkPart, Shape
from ..parts.scaling import Proportions, Scaler, soften


def posterior_scale(output: Tensor) -> Tensor:
    """From a network's output, a scale between e⁻⁹ and e³, which is about e⁻¹ at first."""
    return (bound(output + 2, 6) - 3).exp()


class Encoder(NetworkPart):
    """Maps rows to a Gaussian's mean and scale, and to `extra` more numbers for a subclass to use.

    Rows with steps come with a `reader`, which builds the module that turns each step into `width` numbers.
    """

    def __init__(
        self,
        shape: Shape,
        latent: int,
        extra: int,
        net: NetFactory,
        context: int,
        missing: bool,
        categories: Sequence[int] = (),
        proportions: bool = False,
        reader: Callable[[], Any] | None = None,
        stepwise: bool = False,
    ):
        # With missing values the network also sees which cells are absent, as more columns or channels.
        planes = (1, *shape) if missing and len(shape) == 2 else shape
        inputs = planes[0] * (1 + missing) + Categories.WIDTH * sum(map(bool, categories))
        own = reader and reader()
        in_shape = (1, own.width) if own else (inputs, *planes[1:])
        super().__init__(net, in_shape, (*[1] * stepwise, 2 * latent + extra), context)
        for weight in self.context_image.parameters() if own and self.context_image else ():
            nn.init.zeros_(weight)  # so that each channel starts as one latent, whatever y is
        self.shape, self.planes, self.missing = shape, planes, missing and not own
        self.split = (latent, latent, extra)
        self.scaler = own or (Proportions(shape) if proportions else Scaler(shape))
        self.categories = Categories(categories) if any(categories) else None

    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        super().initialize(x, y)
        self.scaler.initialize(x)

    def misfits(self, x: Tensor) -> list[int]:
        return self.scaler.misfits(x)

    def encode(self, x: Tensor, y: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        h = self.scaler(x)
        if len(self.shape) == 1 and isinstance(self.scaler, Scaler):
            h = soften(h)
        if self.categories is not None:
            h = h * self.categories.is_number  # the position of a level is no quantity
        if self.missing:
            h = h.reshape(*h.shape[: -len(self.shape)], *self.planes)
            absent = h.isnan()
            h = torch.cat([h.masked_fill(absent, 0), absent.to(h.dtype)], -len(self.planes))
        if self.categories is not None:
            h = torch.cat([h, self.categories(x)], -1)
        loc, log_scale, extra = self.run(h, y).split(self.split, -1)
        return loc, posterior_scale(log_scale), extra


class Categories(nn.Module):
    """A learned vector for each level of a table's categories. A hole, and a level that is new, get zeros."""

    WIDTH = 6
    is_number: Tensor
    columns: Tensor
    sizes: Tensor

    def __init__(self, categories: Sequence[int]):
        super().__init__()
        reserve(self.WIDTH * sum(categories))
        sizes = torch.tensor(categories)
        for name, value in {
            "is_number": sizes == 0,
            "columns": sizes.nonzero()[:, 0],
            "sizes": sizes[sizes > 0],
        }.items():
            self.register_buffer(name, value, persistent=False)
        self.vectors = nn.Parameter(torch.randn(sum(categories), self.WIDTH) / 2)

    def forward(self, x: Tensor) -> Tensor:
        levels = x.index_select(-1, self.columns).nan_to_num(-1).round()
        known = (levels >= 0) & (levels < self.sizes)
        rows = (levels * known).long() + self.sizes.cumsum(0) - self.sizes
        return (F.embedding(rows, self.vectors) * known[..., None]).flatten(-2)
