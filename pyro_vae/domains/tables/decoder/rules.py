"""What no drawn or estimated cell may be: a level that is withheld, or a value that breaks a rule of the data."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .facts import Columns
from .findings import Case, Findings
from .forecast import NEVER, Forecast
from .measuring import SPIKES
from .ties import TIES

UNLIKELY = -30.0  #: the logit added to a level that another cell rules out. If all are, one is still chosen


class Rules:
    """The limits on a table's cells. Each method takes whole rows `x`, with NaN for all that is not known yet.

    Its `holes` say which of those are known to be missing, and `exact` which of each column's ties always held.
    """

    def __init__(self, table: Columns, findings: Findings):
        self.table, self.withheld = table, [list(levels) for levels in findings.withheld or [()] * len(table.levels)]
        self.bounds: list[list[tuple[int, float, float]]] = [[] for _ in table.levels]
        for lower, upper, least, most in findings.orders:
            self.bounds[upper].append((lower, least, most))
            self.bounds[lower].append((upper, -most, -least))
        #: For each column: its cases, each with one that rules it out.
        self.cases: list[list[tuple[Case, Case]]] = [[] for _ in table.levels]
        for pair in findings.exclusions:
            for own, other in (pair, pair[::-1]):
                self.cases[own.column].append((own, other))

    def reads_others(self, j: int) -> bool:
        """Whether the limits on column `j` depend on the rest of the row."""
        return bool(self.bounds[j] or self.cases[j] or self.table.decides[j])

    def order_of_filling(self) -> list[int]:
        """That of drawing, but a column that may have to stay a hole comes after those that decide so."""
        return sorted(self.table.order, key=lambda j: any(own.kind == "present" for own, _ in self.cases[j]))

    def rules_out(self, j: int, kind: str, x: Tensor, holes: Tensor | None = None) -> Tensor:
        """The rows in which column `j` cannot be `missing`, or cannot be `present`."""
        found = torch.zeros_like(x[..., j], dtype=torch.bool)
        for own, other in self.cases[j]:
            found = found | other.holds(x, holes) if own.kind == kind else found
        return found

    def window(self, j: int, x: Tensor, holes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The least and the most that column `j` may be."""
        low, high = torch.full_like(x[..., j], -math.inf), torch.full_like(x[..., j], math.inf)
        for partner, least, most in self.bounds[j]:
            value = x[..., partner]
            for fill in self.table.fill_values[partner]:
                value = value.masked_fill(value == fill, math.nan)
            low = torch.where(value + least > low, value + least, low)
            high = torch.where(value + most < high, value + most, high)
        for own, other in self.cases[j]:
            if ends := own.otherwise(self.table.steps[j]):
                holds = other.holds(x, holes)
                low, high = (
                    low.masked_fill(holds & (low < ends[0]), ends[0]),
                    high.masked_fill(holds & (high > ends[1]), ends[1]),
                )
        return low, high

    def restrict(self, forecast: Forecast, x: Tensor | None, holes: Tensor | None, exact: Tensor) -> Forecast:
        """The forecast, without what is ruled out."""
        table, columns = self.table, range(len(self.bounds))[forecast.columns]
        if forecast.tied is not None:
            forecast.logits = forecast.logits - F.pad(exact[forecast.columns] * UNLIKELY, (SPIKES, forecast.components))
        for place, j in enumerate(columns):
            if (penalty := self._level_penalty(j, x, holes, exact)) is None:
                continue
            penalty = penalty.to(forecast.logits)
            if place in forecast.level_logits:
                forecast.level_logits[place] = forecast.level_logits[place] + penalty
            own = F.pad(penalty[..., :SPIKES], (0, forecast.logits.shape[-1] - min(SPIKES, table.levels[j])))
            if forecast.tied is not None:
                tied = forecast.tied[..., place, :].clamp(0, table.levels[j] - 1).long()
                own = own + F.pad(penalty.expand(*tied.shape[:-1], -1).gather(-1, tied), (SPIKES, forecast.components))
            forecast.logits = forecast.logits + F.pad(own[..., None, :], (0, 0, place, len(columns) - place - 1))
        if x is not None and any(self.bounds[j] or self.cases[j] for j in columns):
            lows, highs = zip(*(self.window(j, x, holes) for j in columns), strict=True)
            forecast.narrow(torch.stack(lows, -1), torch.stack(highs, -1))
            for kind, logit in {"missing": NEVER, "present": -NEVER}.items() if table.has_holes else ():
                ruled_out = torch.stack([self.rules_out(j, kind, x, holes) for j in columns], -1)
                forecast.hole = torch.where(ruled_out, logit, forecast.hole)
        return forecast

    def _level_penalty(self, j: int, x: Tensor | None, holes: Tensor | None, exact: Tensor) -> Tensor | None:
        """What to add to the logits of a category's levels. A known state rules out the postal codes of all others."""
        table, penalties = self.table, []

        def marking(levels: list[int]) -> Tensor:
            marks = torch.zeros(table.levels[j], device=exact.device)
            marks[levels] = 1
            return marks

        if self.withheld[j]:
            penalties.append(marking(self.withheld[j]) * NEVER)
        if x is not None and table.levels[j]:
            for decided in table.decides[j]:
                _, _, keys, entries, _ = (field[0] for field in table.ties(slice(decided, decided + 1)))
                follows = entries.new_full((table.levels[j] + 1,), math.nan)
                follows[keys.clamp(max=table.levels[j]).long()] = entries
                differs = (x[..., decided, None] - follows[:-1]).abs() > table.steps[decided] / 2
                penalties.append((differs & exact[decided, TIES - 1]) * UNLIKELY)
            for own, other in self.cases[j]:
                if own.kind == "among":
                    penalties.append(other.holds(x, holes)[..., None] * marking(list(map(int, own.values))) * UNLIKELY)
        return sum(penalties[1:], penalties[0]) if penalties else None

    def settle(self, guess: Tensor, x: Tensor) -> Tensor:
        """`x`, whose NaN cells get their `guess` in turn, each moved within the limits that the others set."""
        table, everything = self.table, torch.arange(x.shape[-1], device=x.device)
        is_free = [
            not bounds and all(own.kind in ("among", "missing") for own, _ in cases)
            for bounds, cases in zip(self.bounds, self.cases, strict=True)
        ]
        x = torch.where(x.isnan() & torch.tensor(is_free, device=x.device), guess, x)
        for j in (j for j in self.order_of_filling() if not is_free[j]):
            value, column = guess[..., j : j + 1], slice(j, j + 1)
            moved = table.nearest(value, column, *(end[..., None] for end in self.window(j, x)))
            value = torch.where(table.is_fill(value, column), value, moved)
            x = torch.where(x.isnan() & (everything == j) & ~self.rules_out(j, "present", x)[..., None], value, x)
        return x

    def derive(self, x: Tensor, exact: Tensor) -> Tensor:
        """Whole rows in which each column that follows from those drawn before it does so."""
        turn = self.table.ties()[-1]
        for j in filter(self.table.has_tie.__getitem__, self.table.order):
            x = self._keep_tie(j, x, turn < turn[j], ~x.isnan(), exact)
        return x

    def mend(self, x: Tensor, filled: Tensor, exact: Tensor) -> Tensor:
        """Whole rows whose `filled` cells keep their ties. The finest column comes last, and takes the rest."""
        table = self.table
        for j in sorted(filter(table.has_tie.__getitem__, reversed(table.order)), key=lambda j: -table.steps[j]):
            x = self._keep_tie(j, x, torch.ones_like(filled), filled & ~x.isnan(), exact)
        return x

    def _keep_tie(self, j: int, x: Tensor, readable: Tensor, changeable: Tensor, exact: Tensor) -> Tensor:
        visible = (readable & ~x.isnan())[..., None, :]
        values, usable = self.table.tied_values(torch.where(x.isnan(), 0, x), visible, slice(j, j + 1))
        holds, which = (usable & exact[j]).float()[..., 0, :].max(-1, keepdim=True)
        found = values[..., 0, :].gather(-1, which)
        is_withheld = (found == found.new_tensor([math.inf, *self.withheld[j]])).any(-1, keepdim=True)
        here = torch.arange(x.shape[-1], device=x.device) == j
        return torch.where((holds > 0) & ~is_withheld & changeable & here, found, x)
