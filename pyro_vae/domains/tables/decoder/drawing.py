"""Drawing a table's rows, a column at a time."""

import math

import torch
from torch import Tensor

from .forecast import Forecast
from .predictor import Predictor
from .regression import Expected


@torch.no_grad()
def in_order(predictor: Predictor, from_z: Tensor, x: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """Rows as the model draws them, but with the `given` columns as in `x`, and their log importance weights."""
    table, walk = predictor.columns, _Walk(predictor, from_z, x)
    log_weights, fixed = walk.x.new_zeros(len(walk.x), 1), given.tolist()
    if not predictor.chained:
        forecast = predictor.restrict(predictor.forecast(walk.heard[:, 0]))
        if any(fixed):
            log_weights += forecast.log_chance(table.read(walk.x, from_z.dtype))[:, given].sum(1, keepdim=True)
        walk.x = torch.where(given, walk.x, forecast.draw(holes=True))
    for turn, j in enumerate(table.order):
        column, earlier = slice(j, j + 1), table.ties()[-1] < turn
        forecast = walk.forecast(
            column, earlier, predictor.regression.in_order(walk.scores, walk.seen, column), holes=True
        )
        if fixed[j]:
            log_weights += forecast.log_chance(table.read(walk.x[:, column], from_z.dtype, column))
        else:
            walk.x[:, column] = forecast.draw(holes=True)
            if table.has_tie[j] and any(fixed[later] for later in table.order[turn:]):
                log_weights += _aim(walk, forecast, column, earlier, given)
        walk.tell(column, holes=True)
    return walk.x.reshape(x.shape), log_weights.reshape(x.shape[:-1])


@torch.no_grad()
def into_holes(predictor: Predictor, without_z: Tensor, x: Tensor) -> Tensor:
    """`x` with its NaN cells drawn in turn, each given all that have a value by then."""
    walk = _Walk(predictor, without_z, x)
    wanted = walk.x.isnan()
    if not predictor.chained:
        drawn = predictor.restrict(predictor.forecast(walk.heard[:, 0])).draw(holes=False)
        return torch.where(wanted, drawn, walk.x).reshape(x.shape)
    for j in predictor.columns.order:
        walk.tell(slice(j, j + 1))
    for j in filter(wanted.any(0).tolist().__getitem__, predictor.rules.order_of_filling()):
        column = slice(j, j + 1)
        rows, expected = wanted[:, j], walk.scores.new_ones(2, len(wanted), 1)
        expected[:, rows] = torch.stack(predictor.regression.from_others(walk.scores[rows], walk.seen[rows]))[
            ..., column
        ]
        drawn = walk.forecast(column, torch.ones_like(wanted[0]), Expected(*expected)).draw(holes=False)
        drawn[predictor.rules.rules_out(j, "present", walk.x)] = math.nan
        walk.x[:, column] = torch.where(wanted[:, column], drawn, walk.x[:, column])
        walk.tell(column, rows=wanted[:, column])
    return predictor.rules.mend(walk.x, wanted, predictor.exact_ties()).reshape(x.shape)


class _Walk:
    """Rows that are partly drawn, with what their columns have heard so far."""

    def __init__(self, predictor: Predictor, heard: Tensor, x: Tensor):
        self.predictor, self.table = predictor, predictor.columns
        self.x, self.heard = x.double().reshape(-1, x.shape[-1]).clone(), heard.reshape(-1, 1, heard.shape[-1])
        self.scores, self.seen = heard.new_zeros(self.x.shape), torch.zeros_like(self.x, dtype=torch.bool)
        self.is_number = self.table.facts().levels == 0

    def ties(self, column: slice, readable: Tensor) -> tuple[Tensor, Tensor]:
        """What the column's ties give from the values in the `readable` columns, and whether each may be used."""
        return self.table.tied_values(self.x.nan_to_num(0), (~self.x.isnan() & readable)[:, None], column)

    def forecast(self, column: slice, readable: Tensor, expected: Expected, *, holes: bool = False) -> Forecast:
        """The column's, within the rules. With `holes`, a NaN in a `readable` column is known to be a hole."""
        ties = self.ties(column, readable) if self.table.has_tie[column.start] else None
        forecast = self.predictor.forecast_from(
            self.heard, column, ((self.scores * self.is_number)[:, None], expected), ties
        )
        if not self.predictor.rules.reads_others(column.start):
            return self.predictor.restrict(forecast)
        known_holes = self.x.isnan() & readable if holes else None
        return self.predictor.restrict(forecast, torch.where(readable, self.x, math.nan), known_holes)

    def tell(self, column: slice, *, rows: Tensor | bool = True, holes: bool = False) -> None:
        """Let the columns still to come hear of this one's values in these `rows` and, with `holes`, of its holes."""
        cells = self.table.read(self.x[:, column], self.heard.dtype, column)
        cells = cells._replace(present=cells.present & rows)
        features = self.table.features(cells, column)
        features = features if holes else features * cells.present[..., None]
        self.heard = self.predictor.chain.messages(features, cells, column).add_(self.heard)
        self.scores[:, column] += self.table.scores(cells, column) * cells.present
        self.seen[:, column] |= cells.present


def _aim(walk: _Walk, forecast: Forecast, column: slice, earlier: Tensor, given: Tensor) -> Tensor:
    """Set half of the drawn cells to what a tie with a later, given column asks. Returns the log weight for that.

    Parts that are drawn freely would next to never add up to a given total.
    """
    values, usable = walk.ties(column, earlier | given)
    aimed, which = (usable & ~walk.ties(column, earlier)[1]).max(-1)
    target, drawn = values.gather(-1, which[..., None])[..., 0], walk.x[:, column]
    walk.x[:, column] = torch.where(aimed & (torch.rand_like(drawn) < 0.5), target, drawn)
    cells = walk.table.read(walk.x[:, column], walk.heard.dtype, column)
    chance, hit = forecast.log_chance(cells).double(), cells.present & ((cells.value - target).abs() < cells.reach)
    return torch.where(aimed, math.log(2) + torch.where(hit, chance - chance.exp().log1p(), 0), 0)
