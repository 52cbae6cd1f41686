"""One column of a table: what its cells mean, and the way from them to numbers and back."""

import re
import reprlib
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import torch

from ...data.labels import Name, text_of
from .decoder.calendar import EPOCH, shift_clock
from .frames import ColumnValues, from_objects, maker_of, plain

KINDS = ("real", "integer", "category", "datetime", "duration", "id", "ignore", "empty")
SECOND = np.timedelta64(1, "s")
ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?")


@dataclass(frozen=True)
class Column:
    """A column, as `vae.schema.layout.columns` has it. Inside the model a time is in seconds, from 1970 in UTC.

    Attributes:
        name: Its name.
        kind: `real`, `integer`, `category`, `datetime` or `duration`. `id`, `ignore` and `empty` are not modelled.
        levels: A category's values. Inside the model each is its position here, and any other comes after the last.
        holes: The share of its cells that were missing.
        zone: The time zone of its times.
        local_days: They are midnights in that zone, so they are counted by its clock.
        form: The kind of object that its cells were, or the `strftime` pattern of times that came as text.
        dtype: How its library stored it.
        ends: Its least and greatest value as text, if float64 may round them.
        withheld: The positions of the levels that are never drawn, since too few people have them.
        personal: It is the same in all rows that share an `id`.
    """

    name: Hashable
    kind: str
    levels: tuple[Name, ...] = ()
    holes: float = 0.0
    zone: str | None = None
    local_days: bool = False
    form: str | None = None
    dtype: Any = None
    ends: tuple[str, ...] = ()
    withheld: tuple[int, ...] = ()
    personal: bool = False

    @property
    def is_modelled(self) -> bool:
        return self.kind not in ("id", "ignore", "empty")

    def summary(self) -> str:
        notes = [f"{len(self.levels):,} levels: {reprlib.repr(list(self.levels))[1:-1]}"] if self.levels else []
        notes += [f"{len(self.withheld):,} too rare to be drawn"] if self.withheld else []
        notes += [self.zone] if self.zone else []
        return "; ".join(notes + ([f"{100 * self.holes:.2g}% missing"] if 0 < self.holes < 0.995 else []))

    def error(self, finding: str) -> ValueError:
        return ValueError(f"column {self.name!r} {finding}")

    def encode(self, cells: ColumnValues) -> np.ndarray:
        """The cells as float64, with NaN for a hole."""
        if cells.holes().all():
            return np.full(len(cells.values), np.nan)
        if self.kind == "category":
            return self._positions(cells)
        if self.kind in ("real", "integer"):
            return self._numbers(cells)
        if cells.values.dtype == object and self.kind == "datetime":
            cells = self.parse_times(cells)
        if cells.form == "time":  # of day
            cells = from_objects(
                t if t is None else datetime.combine(datetime.min, t) - datetime.min for t in cells.values
            )
        if cells.values.dtype.kind != ("M" if self.kind == "datetime" else "m"):
            raise self.error(f"holds {example(cells)!r}, but must hold {self.kind}s, or text such as '2024-01-31'")
        if bool(cells.zone) != bool(self.zone):
            raise self.error(f"has the time zone {cells.zone}, but the model's has {self.zone}: localise it alike")
        seconds = seconds_of(cells.values)
        return shift_clock(seconds, self.zone, to_local=True) if self.local_days else seconds

    def _numbers(self, cells: ColumnValues) -> np.ndarray:
        try:
            if cells.values.dtype.kind in "Mm":
                raise TypeError
            return cells.values.astype(np.float64, copy=False)
        except TypeError, ValueError:
            odd = next((v for v in cells.values[~cells.holes()] if not is_number(v)), example(cells))
            raise self.error(f"holds {odd!r}, but must hold numbers: parse it, as with pandas.to_numeric") from None

    def _positions(self, cells: ColumnValues) -> np.ndarray:
        known: dict[Any, int] = {_spaced(level): position for position, level in enumerate(self.levels)}
        folded = Counter(_spaced(level).casefold() for level in self.levels)
        any_case = {text.casefold(): k for text, k in known.items() if len(text) > 2 and folded[text.casefold()] == 1}
        for position, level in enumerate(self.levels):
            known |= {text_of(level): position} | ({str(int(level)): position} if type(level) is bool else {})
        is_rounded = cells.form == "long" and self.form != "long"  # as its levels then are
        labels = labels_of(ColumnValues(cells.values.astype(np.float64)) if is_rounded else cells)
        found: dict[Any, float] = {
            label: known.get(
                text_of(plain(label)),
                known.get(_spaced(label), any_case.get(_spaced(label).casefold(), len(self.levels))),
            )
            for label in set(labels)
        }
        positions = np.fromiter(map((found | {None: np.nan}).get, labels), np.float64, len(labels))
        are_codes = cells.values.dtype != object and not is_number(self.levels[0])
        are_renamed = len(labels) >= 10 and 2 <= len(found.keys() - {None}) <= len(self.levels) <= 20
        if np.nanmin(positions) == len(self.levels) and (are_codes or are_renamed):
            raise self.error(f"holds {example(cells)!r}, but the model's has {self.summary()}")
        return positions

    def parse_times(self, cells: ColumnValues) -> ColumnValues:
        """Times from text in the ISO order, which alone is not ambiguous."""
        parsed = {}
        for value in set(cells.values.tolist()) - {None}:
            try:
                parsed[value] = datetime.fromisoformat(value.strip()) if isinstance(value, str) else value
            except ValueError:
                raise self.error(
                    f"holds {value!r}, which is no date such as '2024-01-31': parse it with its format, as by "
                    "pandas.to_datetime(column, format=...)"
                ) from None
        return from_objects(map(parsed.get, cells.values))

    def decode(self, numbers: np.ndarray) -> ColumnValues:
        """The inverse of `encode`."""
        holes = np.isnan(numbers)
        if self.kind == "category":
            levels = np.array([*map(maker_of(self.form), self.levels), None], object)
            return ColumnValues(levels[np.where(holes, -1, numbers).round().astype(np.int64)])
        if self.kind not in ("datetime", "duration"):
            numbers = numbers.round() if self.kind == "integer" else numbers
            if self.form == "decimal":
                return ColumnValues(np.array([None if v != v else Decimal(repr(v)) for v in numbers.tolist()], object))
            if self.ends:
                least, greatest = map(int, self.ends)
                exact = {float(least): least, float(greatest): greatest}
                whole = [None if v != v else exact.get(v, int(v)) for v in numbers.tolist()]
                return ColumnValues(np.array(whole, object))
            return ColumnValues(numbers)
        seconds = shift_clock(numbers, self.zone, to_local=False) if self.local_days else numbers
        times = (seconds * 1e6).round().astype("timedelta64[us]")
        if self.kind == "duration" and self.form is None:
            return ColumnValues(times)
        times = EPOCH + times
        if self.ends:  # rounding would take the last moment of all past its limit
            ends = np.array(self.ends, "datetime64")
            at_end = seconds[:, None] == seconds_of(ends)
            unit = np.promote_types(ends.dtype, times.dtype) if at_end.any() else times.dtype
            times = np.where(at_end.any(1), EPOCH, times).astype(unit)
            times[at_end.any(1)] = ends[at_end.argmax(1)[at_end.any(1)]]
        if self.form is None:
            return ColumnValues(times, self.zone)
        moments = times.astype("datetime64[us]").tolist()
        return ColumnValues(np.array([moment and self._written(moment) for moment in moments], object))

    def _written(self, moment: datetime) -> Any:
        if self.form in ("date", "time"):
            return getattr(moment, self.form)()
        return moment.strftime(str(self.form).replace("%Y", f"{moment.year:04}"))  # some systems would write 1 for 0001

    def fresh(self, count: int) -> ColumnValues:
        """New, distinct values for an `id` column."""
        if self.form is None:
            return ColumnValues(np.arange(1.0, count + 1) + int(self.ends[1]))
        draws = torch.randint(256, (count, 16), dtype=torch.uint8, device="cpu").numpy()
        made = [UUID(bytes=row.tobytes(), version=4) for row in draws]
        return ColumnValues(np.array(made if self.form == "uuid" else list(map(str, made)), object))


def seconds_of(times: np.ndarray) -> np.ndarray:
    """Durations in seconds, or times in seconds from 1970."""
    return (times - EPOCH if times.dtype.kind == "M" else times) / SECOND


def labels_of(cells: ColumnValues) -> list[Any]:
    """The cells as Python values, with None for a hole."""
    values = cells.values.astype(cells.values.dtype.kind + "8[us]") if cells.values.dtype.kind in "Mm" else cells.values
    return np.where(cells.holes(), None, values.astype(object)).tolist()  # type: ignore[call-overload]


def example(cells: ColumnValues) -> Any:
    return plain(cells.values[~cells.holes()][:1].astype(object)[0])


def is_number(value: Any) -> bool:
    try:
        float(value)
    except TypeError, ValueError:
        return False
    return True


def _spaced(label: Any) -> str:
    """A label with plain spaces, and none around it."""
    return " ".join(str(label).split())
