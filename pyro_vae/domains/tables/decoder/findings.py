"""What the table's domain tells its decoder about the rows, beside the kinds of the columns."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .calendar import Calendar


class Order(NamedTuple):
    """One column is never above another, and the gap between them has these bounds."""

    lower: int
    upper: int
    least: float
    most: float


class Case(NamedTuple):
    """Something that a cell may be."""

    column: int
    kind: str  #: `missing`, `present`, `among` some levels, `at most` or `above` a number, or `not zero`
    values: tuple[float, ...] = ()

    def holds(self, x: Tensor, holes: Tensor | None = None) -> Tensor:
        """In which rows it does. A NaN is a cell that is not known yet, unless it is one of the `holes`."""
        value = x[..., self.column]
        match self.kind:
            case "missing":
                return torch.zeros_like(value, dtype=torch.bool) if holes is None else holes[..., self.column]
            case "among":
                return (value[..., None] == value.new_tensor(self.values)).any(-1)
            case "at most":
                return value <= self.values[0]
            case "above":
                return value > self.values[0]
            case "not zero":
                return value.abs() > 0
        return ~value.isnan()

    def otherwise(self, step: float) -> tuple[float, float] | None:
        """The least and the most that a number with this step may be, if the case is not to hold."""
        match self.kind:
            case "at most":
                return self.values[0] + step, math.inf
            case "above":
                return -math.inf, self.values[0]
            case "not zero":
                return 0, 0
        return None


@dataclass(frozen=True)
class Findings:
    """Columns are given by their positions."""

    withheld: tuple[tuple[int, ...], ...] = ()  #: for each column, the levels that are never drawn
    personal: tuple[int, ...] = ()  #: the columns that are the same in all of a person's rows
    orders: tuple[Order, ...] = ()
    calendars: tuple[Calendar, ...] = ()
    exclusions: tuple[tuple[Case, Case], ...] = ()  #: the pairs of cases that no row has both of
