"""Finding the days and hours that a column of times keeps to."""

import math
from collections.abc import Sequence
from zoneinfo import available_timezones

import numpy as np

from ..columns import Column
from ..decoder.calendar import DAY, Calendar, Days, shift_clock
from ..decoder.measuring import without_fill_values

EVIDENCE = 12  #: a rule counts if times that are spread evenly would keep it with a chance below exp(−this)
DAYS_OF_MONTH = 4  #: the most that a rule names
YEARS = 300  #: the longest span for which a calendar is laid out
WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


def find_calendars(columns: Sequence[Column], x: np.ndarray) -> tuple[Calendar, ...]:
    found = (_find(j, column, x[:, j]) for j, column in enumerate(columns) if column.kind == "datetime")
    return tuple(calendar for calendar in found if calendar is not None)


def _find(j: int, column: Column, values: np.ndarray) -> Calendar | None:
    times = np.unique(without_fill_values(values))
    times = times[~np.isnan(times)]
    if np.ptp(times) > YEARS * 366 * DAY:
        return None
    zone = column.zone if column.zone and not column.local_days and column.zone in available_timezones() else None
    days, seconds = np.divmod(shift_clock(times, zone, to_local=True), DAY)
    seen, span = Days.of(np.unique(days)), Days.of(np.arange(days.min(), days.max() + 1))

    def of_month(found: Days, lasts: bool) -> np.ndarray:
        return np.where(found.is_last & lasts, -1, found.of_month)

    lasts = len(np.unique(of_month(seen, True))) < len(np.unique(seen.of_month))
    month_days = _kept(of_month(seen, lasts), of_month(span, lasts))
    # At one time of day in UTC, the column's step says all that there is to say about the hours.
    has_hours = np.ptp(times % DAY) > 0 and _kept(seconds // 3600, np.arange(24))
    calendar = Calendar(
        j,
        zone,
        _kept(seen.weekday, span.weekday),
        month_days if len(month_days) <= DAYS_OF_MONTH else (),
        _kept(np.unique(seen.month) % 12, np.unique(span.month) % 12),
        _hours(np.unique(seconds)) if has_hours else (),
    )
    return calendar if any(calendar[2:]) else None


def _kept(seen: np.ndarray, possible: np.ndarray) -> tuple[int, ...]:
    """The distinct values that were `seen`, if so many draws from the `possible` ones would have shown others."""
    kept = np.unique(seen)
    return tuple(map(int, kept)) if -len(seen) * math.log(np.isin(possible, kept).mean()) > EVIDENCE else ()


def _hours(seconds: np.ndarray) -> tuple[tuple[int, int], ...]:
    """The stretches of the day that hold these rising times, with their ends on half hours."""
    stretches = np.split(seconds, np.flatnonzero(np.diff(seconds // 3600) > 1) + 1)
    return tuple(
        (int(run[0] // 1800 * 1800), max(int(-(-run[-1] // 1800) * 1800), int(run[-1]) + 1)) for run in stretches
    )


def calendar_in_words(calendar: Calendar, columns: Sequence[Column]) -> str:
    def clock(seconds: int) -> str:
        return f"{seconds // 3600:02}:{seconds % 3600 // 60:02}"

    days = " or ".join("the last day" if day < 0 else f"day {day}" for day in calendar.days)
    parts = [
        ", ".join(WEEKDAYS[day] for day in calendar.weekdays),
        days and f"{days} of the month",
        ", ".join(MONTHS[month] for month in calendar.months),
        ", ".join(" to ".join(dict.fromkeys(map(clock, ends))) for ends in calendar.hours),
    ]
    return f"{columns[calendar.column].name} keeps to {'; '.join(filter(None, parts))}"
