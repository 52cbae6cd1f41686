"""The rules that a table's rows keep: finding them, putting them into words, and telling which rows break them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from ....runtime import seeded
from ..columns import Column
from ..decoder.findings import Findings
from ..decoder.part import MAX_CHAINED
from ..decoder.predictor import Predictor
from .calendars import calendar_in_words, find_calendars
from .exclusions import exclusion_in_words, find_exclusions
from .orders import find_orders

type Test = Callable[[torch.Tensor], torch.Tensor | np.ndarray]  #: gives the rows that break a rule


def find_rules(columns: Sequence[Column], x: np.ndarray) -> Findings:
    """All but the ties, which the decoder finds itself. Between the columns of a very wide table there are none."""
    if len(columns) > MAX_CHAINED:
        return Findings(calendars=find_calendars(columns, x))
    return Findings((), (), find_orders(columns, x), find_calendars(columns, x), find_exclusions(columns, x))


def stated(findings: Findings, columns: Sequence[Column]) -> Iterator[tuple[str, Test]]:
    """Each rule in words, with its test."""
    for lower, upper, *_ in findings.orders:
        words = f"{columns[lower].name} is never above {columns[upper].name}"
        yield words, lambda x, lower=lower, upper=upper: x[:, lower] > x[:, upper]  # type: ignore[misc]
    for calendar in findings.calendars:
        words = calendar_in_words(calendar, columns)
        yield words, lambda x, calendar=calendar: ~calendar.allows(x[:, calendar.column].numpy())  # type: ignore[misc]
    for pair in findings.exclusions:
        words = exclusion_in_words(pair, columns)
        yield words, lambda x, pair=pair: pair[0].holds(x, x.isnan()) & pair[1].holds(x, x.isnan())  # type: ignore[misc]


def stated_ties(columns: Sequence[Column], x: np.ndarray) -> Iterator[tuple[str, Test]]:
    """The same for the exact ties that a decoder finds in these rows."""
    if len(columns) > MAX_CHAINED:
        return
    personal = tuple(j for j, column in enumerate(columns) if column.personal)
    with seeded(0):
        levels = tuple(len(column.levels) for column in columns)
        predictor = Predictor(levels, 1, 0, 1, 0, True, 1, Findings(personal=personal))
        predictor.initialize(torch.from_numpy(x)[torch.randperm(len(x))[: 2**14]])
    table, said = predictor.columns, set()
    formulas, source = table.ties()[:2]
    for j, tie in sorted(predictor.exact_ties().nonzero().tolist(), key=lambda pair: -table.order.index(pair[0])):
        inputs = formulas[j, tie, :-1].nonzero()[:, 0].tolist() if tie < formulas.shape[1] else [int(source[j])]

        def breaks(rows: torch.Tensor, j: int = j, tie: int = tie) -> torch.Tensor:
            values, usable = table.tied_values(rows.nan_to_num(0), ~rows.isnan()[:, None], slice(j, j + 1))
            return ((values[:, 0, tie] - rows[:, j]).abs() > table.steps[j] / 2) & usable[:, 0, tie]

        if frozenset([j, *inputs]) not in said:
            said.add(frozenset([j, *inputs]))
            yield f"{columns[j].name} follows from {', '.join(str(columns[i].name) for i in inputs)}", breaks
