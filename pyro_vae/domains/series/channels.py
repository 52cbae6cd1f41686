"""The kinds of channel, and how an encoder reads them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...data.ragged import before_the_end
from ...parts.scaling import Scaler

KINDS = ("real", "integer", "binary", "count")
CONTINUOUS = KINDS[:2]  #: these have a normal density, and the others a probability


def kind_of(values: Tensor) -> str:
    """That of a channel, from its steps in order.

    Whole numbers are counts only if they jump about as much as counts must. A pressure of 1013 or 1014 is none.
    """
    values = values[~values.isnan()].double()
    if ((values == 0) | (values == 1)).all():
        return "binary"
    if (values % 1).any():
        return "real"
    return "count" if values.min() >= 0 and values.diff().square().mean() > values.mean() else "integer"


def positions_of(kinds: Sequence[str], wanted: Sequence[str]) -> list[int]:
    return [position for position, kind in enumerate(kinds) if kind in wanted]


class Readings(nn.Module):
    """Gives each step's values, each channel in its own scale, and then a flag for each hole."""

    is_count: Tensor
    is_binary: Tensor

    def __init__(self, kinds: Sequence[str]):
        super().__init__()
        self.scaler, self.width = Scaler((len(kinds),)), 2 * len(kinds)
        for kind in ("count", "binary"):
            self.register_buffer(f"is_{kind}", torch.tensor([own == kind for own in kinds]), persistent=False)

    def initialize(self, x: Tensor) -> None:
        self.scaler.initialize(self._logs(x).flatten(0, 1))

    def misfits(self, x: Tensor) -> list[int]:
        return self.scaler.misfits(self._logs(x).flatten(0, 1))

    def forward(self, x: Tensor) -> Tensor:
        u, holes = self.scaler(self._logs(x)), x.isnan()
        u = torch.where(self.is_binary, x.to(u.dtype), u.clamp(-1e6, 1e6))
        steps = torch.cat([_bridged(u, holes), holes.to(u.dtype)], -1)
        return steps.where(before_the_end(holes)[..., None], torch.nan)

    def _logs(self, x: Tensor) -> Tensor:
        return torch.where(self.is_count.to(x.device), x.clamp(min=0).log1p(), x)


def _bridged(u: Tensor, holes: Tensor) -> Tensor:
    """`u` with a straight line through each run of holes, which the network then has only to correct."""
    steps = u.shape[1]
    places = torch.arange(steps, device=u.device)[:, None]
    before = places.where(~holes, -1).cummax(1).values
    after = places.where(~holes, steps).flip(1).cummin(1).values.flip(1)
    before, after = before.where(before >= 0, after), after.where(after < steps, before)
    first, last = (u.nan_to_num(0).gather(1, end.clamp(0, steps - 1)) for end in (before, after))
    return first.lerp(last, ((places - before) / (after - before).clamp(min=1)).clamp(0, 1).to(u.dtype))
