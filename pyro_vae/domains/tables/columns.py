"""One column of a table: what its cells mean, and the way from them to numbers and back."""

import re
import reprlib
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from ...data.labels import Name, text_of
from .frames import ColumnValues, from_objects, plain

KINDS = ("real", "integer", "category", "datetime", "duration", "ignore", "empty")
EPOCH, SECOND = np.datetime64(0, "s"), np.timedelta64(1, "s")
ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?)?")


@dataclass(frozen=True)
class Column:
    """A column, as `vae.schema.layout.columns` has it. Inside the model a time is in seconds, from 1970 in UTC.

    Attributes:
        name: Its name.
        kind: `real`, `integer`, `category`, `datetime` or `duration`. One that is `ignore` or `empty` is not modelled.
        levels: A category's values. Inside the model each is its position here, and any other comes after the last.
        holes: The share of its cells that were missing.
        zone: The time zone of its times.
        local_days: They are midnights in that zone, so they are counted by its clock.
        form: `date` or `decimal` for such objects, or the `strftime` pattern of times that came as text.
        dtype: How its library stored it.
    """

    name: Hashable
    kind: str
    levels: tuple[Name, ...] = ()
    holes: float = 0.0
    zone: str | None = None
    local_days: bool = False
    form: str | None = None
    dtype: Any = None

    @property
    def is_modelled(self) -> bool:
        return self.kind not in ("ignore", "empty")

    def summary(self) -> str:
        notes = [f"{len(self.levels):,} levels: {reprlib.repr(list(self.levels))[1:-1]}"] if self.levels else []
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
        if cells.values.dtype.kind != ("M" if self.kind == "datetime" else "m"):
            raise self.error(f"holds {example(cells)!r}, but must hold {self.kind}s, or text such as '2024-01-31'")
        if bool(cells.zone) != bool(self.zone):
            raise self.error(f"has the time zone {cells.zone}, but the model's has {self.zone}: localise it alike")
        seconds = (cells.values - EPOCH if self.kind == "datetime" else cells.values) / SECOND
        return shift_clock(seconds, self.zone, to_local=True) if self.local_days else seconds

    def _numbers(self, cells: ColumnValues) -> np.ndarray:
        try:
            if cells.values.dtype.kind in "Mm":
                raise TypeError
            return cells.values.astype(np.float64, copy=False)
        except (TypeError, ValueError):
            odd = next((v for v in cells.values[~cells.holes()] if not is_number(v)), example(cells))
            raise self.error(f"holds {odd!r}, but must hold numbers: parse it, as with pandas.to_numeric") from None

    def _positions(self, cells: ColumnValues) -> np.ndarray:
        known: dict[Any, int] = {_spaced(level): position for position, level in enumerate(self.levels)}
        for position, level in enumerate(self.levels):
            known |= {text_of(level): position} | ({str(int(level)): position} if type(level) is bool else {})
        labels = labels_of(cells)
        found: dict[Any, float] = {
            label: known.get(text_of(plain(label)), known.get(_spaced(label), len(self.levels)))
            for label in set(labels)
        }
        positions = np.fromiter(map((found | {None: np.nan}).get, labels), np.float64, len(labels))
        if cells.values.dtype != object and np.nanmin(positions) == len(self.levels) and not is_number(self.levels[0]):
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
            levels = np.array([*self.levels, None], object)
            return ColumnValues(levels[np.where(holes, -1, numbers).round().astype(np.int64)])
        if self.kind not in ("datetime", "duration"):
            numbers = numbers.round() if self.kind == "integer" else numbers
            if self.form == "decimal":
                return ColumnValues(np.array([None if v != v else Decimal(repr(v)) for v in numbers.tolist()], object))
            return ColumnValues(numbers)
        seconds = shift_clock(numbers, self.zone, to_local=False) if self.local_days else numbers
        times = (seconds * 1e6).round().astype("timedelta64[us]")
        if self.kind == "duration" or self.form is None:
            return ColumnValues(times if self.kind == "duration" else EPOCH + times, self.zone)
        write = datetime.date if self.form == "date" else lambda time: time.strftime(self.form)
        return ColumnValues(np.array([time and write(time) for time in (EPOCH + times).tolist()], object))


def labels_of(cells: ColumnValues) -> list[Any]:
    """The cells as Python values, with None for a hole."""
    values = cells.values.astype(cells.values.dtype.kind + "8[us]") if cells.values.dtype.kind in "Mm" else cells.values
    return np.where(cells.holes(), None, values.astype(object)).tolist()  # type: ignore[call-overload]


def example(cells: ColumnValues) -> Any:
    return plain(cells.values[~cells.holes()][:1].astype(object)[0])


def is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def _spaced(label: Any) -> str:
    """A label with plain spaces, and none around it."""
    return " ".join(str(label).split())


def shift_clock(seconds: np.ndarray, zone: str | None, *, to_local: bool) -> np.ndarray:
    """Times in UTC by the clock of a zone, or the other way."""
    source, target = (UTC, ZoneInfo(str(zone)))[:: 1 if to_local else -1]
    distinct, where = np.unique(np.nan_to_num(seconds), return_inverse=True)
    times = (EPOCH + (distinct * 1e6).round().astype("timedelta64[us]")).tolist()
    moved = [time.replace(tzinfo=source).astimezone(target).replace(tzinfo=None) - time for time in times]
    return seconds + np.array([gap.total_seconds() for gap in moved])[where]
