"""What no drawn or estimated cell may be: a level that is withheld, or a value that breaks a rule of the data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .facts import Columns
from .forecast import NEVER, Forecast
from .measuring import SPIKES
from .ties import TIES

UNLIKELY = -30.0  #: the logit added to a level that another cell rules out. If all are, one is still chosen


class Order(NamedTuple):
    """One column is never above another, and the gap between them has these bounds."""

    lower: int
    upper: int
    least: float
    most: float


class Rules:
    """The limits on a table's cells. Each method takes whole rows, with NaN for all that is not known yet.

    Args:
        table: The columns' facts.
        withheld: For each column, the levels that are never drawn.
        orders: The pairs of columns that keep their order.
    """

    def __init__(self, table: Columns, withheld: Sequence[Sequence[int]], orders: Sequence[Order]):
        self.table, self.withheld = table, [list(levels) for levels in withheld or [()] * len(table.levels)]
        self.bounds: list[list[tuple[int, float, float]]] = [[] for _ in table.levels]
        for lower, upper, least, most in orders:
            self.bounds[upper].append((lower, least, most))
            self.bounds[lower].append((upper, -most, -least))

    def reads_others(self, j: int) -> bool:
        """Whether the limits on column `j` depend on the rest of the row."""
        return bool(self.bounds[j] or self.table.decides[j])

    def window(self, j: int, x: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the most that column `j` may be."""
        low, high = torch.full_like(x[..., j], -math.inf), torch.full_like(x[..., j], math.inf)
        for other, least, most in self.bounds[j]:
            value = x[..., other]
            for fill in self.table.fill_values[other]:
                value = value.masked_fill(value == fill, math.nan)
            low = torch.where(value + least > low, value + least, low)
            high = torch.where(value + most < high, value + most, high)
        return low, high

    def restrict(self, forecast: Forecast, x: Tensor | None, exact: Tensor) -> Forecast:
        """The forecast, without what is ruled out. `exact` says which of each column's ties always held."""
        table, columns = self.table, range(len(self.bounds))[forecast.columns]
        for place, j in enumerate(columns):
            if (penalty := self._level_penalty(j, x, exact)) is None:
                continue
            penalty = penalty.to(forecast.logits)
            if place in forecast.level_logits:
                forecast.level_logits[place] = forecast.level_logits[place] + penalty
            own = F.pad(penalty[..., :SPIKES], (0, forecast.logits.shape[-1] - min(SPIKES, table.levels[j])))
            if forecast.tied is not None:
                tied = forecast.tied[..., place, :].clamp(0, table.levels[j] - 1).long()
                own = own + F.pad(penalty.expand(*tied.shape[:-1], -1).gather(-1, tied), (SPIKES, forecast.components))
            forecast.logits = forecast.logits + F.pad(own[..., None, :], (0, 0, place, len(columns) - place - 1))
        if x is not None and any(self.bounds[j] for j in columns):
            lows, highs = zip(*(self.window(j, x) for j in columns), strict=True)
            forecast.narrow(torch.stack(lows, -1), torch.stack(highs, -1))
        return forecast

    def _level_penalty(self, j: int, x: Tensor | None, exact: Tensor) -> Tensor | None:
        """What to add to the logits of a category's levels. A known state rules out the postal codes of all others."""
        table, penalty = self.table, None
        if self.withheld[j]:
            penalty = torch.zeros(table.levels[j], device=exact.device)
            penalty[self.withheld[j]] = NEVER
        for decided in table.decides[j] if x is not None and table.levels[j] else ():
            assert x is not None
            _, _, keys, entries, _ = (field[0] for field in table.ties(slice(decided, decided + 1)))
            follows = entries.new_full((table.levels[j] + 1,), math.nan)
            follows[keys.clamp(max=table.levels[j]).long()] = entries
            differs = (x[..., decided, None] - follows[:-1]).abs() > table.facts().step[decided] / 2
            penalty = (differs & exact[decided, TIES - 1]) * UNLIKELY + (0 if penalty is None else penalty)
        return penalty

    def settle(self, guess: Tensor, x: Tensor) -> Tensor:
        """`x`, whose NaN cells get their `guess` in turn, each moved into the bounds that the others set."""
        table, everything = self.table, torch.arange(x.shape[-1], device=x.device)
        x = torch.where(x.isnan() & torch.tensor([not bounds for bounds in self.bounds], device=x.device), guess, x)
        for j in filter(self.bounds.__getitem__, table.order):
            value, column = guess[..., j : j + 1], slice(j, j + 1)
            low, high = (end[..., None] for end in self.window(j, x))
            moved = table.snap(torch.minimum(torch.maximum(value, low), high), column)
            value = torch.where(table.is_fill(value, column), value, moved)
            x = torch.where(x.isnan() & (everything == j), value, x)
        return x

    def mend(self, x: Tensor, filled: Tensor, exact: Tensor) -> Tensor:
        """Whole rows whose `filled` cells keep the `exact` ties. The finest column comes last, and takes the rest."""
        table, steps, x = self.table, self.table.facts().step.tolist(), x.clone()
        for j in sorted(filter(table.has_tie.__getitem__, reversed(table.order)), key=lambda j: -steps[j]):
            values, usable = table.tied_values(x, torch.ones_like(filled)[..., None, :], slice(j, j + 1))
            holds, which = (usable & exact[j])[..., 0, :].max(-1)
            found = values[..., 0, :].gather(-1, which[..., None])[..., 0]
            holds = holds & filled[..., j] & ~torch.isin(found, found.new_tensor(self.withheld[j]))
            x[..., j] = torch.where(holds, found, x[..., j])
        return x
