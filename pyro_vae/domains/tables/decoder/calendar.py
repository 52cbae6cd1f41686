"""The times that a column keeps to, such as weekdays, office hours or the first of each month."""

from datetime import UTC
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

EPOCH = np.datetime64(0, "s")
DAY = 86400


def shift_clock(seconds: np.ndarray, zone: str | None, *, to_local: bool) -> np.ndarray:
    """Times in UTC by the clock of a zone, or the other way. Without a zone they stay as they are."""
    if zone is None:
        return seconds
    source, target = (UTC, ZoneInfo(zone))[:: 1 if to_local else -1]
    quarters = (
        np.nan_to_num(seconds).clip(-6e10, 2.5e11) // 900
    )  # the years 68 to 9892. Clocks change on a quarter hour
    distinct, where = np.unique(quarters, return_inverse=True)
    times = (EPOCH + (distinct * 900).astype("timedelta64[s]")).tolist()
    moved = [time.replace(tzinfo=source).astimezone(target).replace(tzinfo=None) - time for time in times]
    return seconds + np.array([gap.total_seconds() for gap in moved])[where]


class Days(NamedTuple):
    """What a calendar says of some days."""

    weekday: np.ndarray  #: from 0 for Monday
    of_month: np.ndarray  #: from 1
    is_last: np.ndarray  #: of its month
    month: np.ndarray  #: counted from January 1970

    @classmethod
    def of(cls, days: np.ndarray) -> Days:
        """For days that are counted from 1970."""
        dates = days.astype(np.int64).astype("datetime64[D]")
        months = dates.astype("datetime64[M]")
        return cls((days + 3) % 7, (dates - months).astype(int) + 1, dates + 1 == months + 1, months.astype(int))


class Calendar(NamedTuple):
    """The times that a column may have, by the clock of `zone`. An empty tuple allows any."""

    column: int
    zone: str | None
    weekdays: tuple[int, ...]  #: from 0 for Monday
    days: tuple[int, ...]  #: of the month, with −1 for its last
    months: tuple[int, ...]  #: from 0 for January
    hours: tuple[tuple[int, int], ...]  #: the seconds of the day from which, and before which, it is open

    def allows_days(self, days: np.ndarray) -> np.ndarray:
        found = Days.of(days)
        allowed = np.isin(found.of_month, self.days) | (found.is_last & (-1 in self.days)) | (not self.days)
        allowed &= np.isin(found.weekday, self.weekdays) | (not self.weekdays)
        return allowed & (np.isin(found.month % 12, self.months) | (not self.months))

    def allows(self, seconds: np.ndarray) -> np.ndarray:
        """Which times it allows. A hole is allowed."""
        days, time = np.divmod(shift_clock(np.nan_to_num(seconds), self.zone, to_local=True), DAY)
        in_hours = np.searchsorted(np.ravel(self.hours or (0, DAY)), time, "right") % 2 == 1
        return (self.allows_days(days) & in_hours) | np.isnan(seconds)

    def open_time(self, low: float, high: float, origin: float, step: float) -> np.ndarray:
        """The corners of a line from times to a clock that runs only while the calendar allows.

        The clock is right at `origin`, and the line goes a year past `low` and `high`. With a `step` above 0 the times
        are `origin + k * step`, and each lasts a step.
        """
        days = np.arange(low // DAY - 366, high // DAY + 367)
        local = days[self.allows_days(days), None, None] * DAY + np.array(self.hours or [(0, DAY)])
        ends = np.maximum.accumulate(shift_clock(local.ravel(), self.zone, to_local=False)).reshape(-1, 2)
        if step:
            ends = origin + (np.ceil((ends - origin - 1e-4) / step) - 0.5) * step
        ends = ends[ends[:, 1] > ends[:, 0]]
        lengths = np.diff(ends)
        clock = (lengths.cumsum(0) - lengths * [1, 0]).ravel()
        return np.stack([ends.ravel(), clock - np.interp(origin, ends.ravel(), clock) + origin])
