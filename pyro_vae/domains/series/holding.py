"""The containers that hold series, taken apart into steps and put together again."""

from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import torch
from narwhals import dependencies
from torch import Tensor

from ...data import Ragged
from ...data.containers import as_array, column_positions, take
from ..tables.frames import library_of

REGULAR = 0.9  #: times are meant to be evenly spaced if this share of them are. Weekdays alone are not


class Held(NamedTuple):
    """Some series, and how they were held."""

    series: Ragged  #: each with the axes `(steps, channels)`
    items: Sequence[Any] | None  #: the user's objects, one for each, or None if all lie in one array
    is_single: bool  #: whether the data was one series, and not a list of them
    is_flat: bool  #: whether it had no axis of channels

    def give(self, rows: list[Tensor], names: list[Hashable] | None, *, only_holes: bool = False) -> Any:
        """Results for each series in the same container. A frame keeps its index and its other columns."""
        if self.items is None:
            return torch.stack(rows).squeeze(2) if self.is_flat else torch.stack(rows)
        found = [
            _into_frame(item, row, names, only_holes) if is_frame(item) else row.squeeze(1) if self.is_flat else row
            for item, row in zip(self.items, rows, strict=True)
        ]
        return found[0] if self.is_single else found


def is_frame(data: Any) -> bool:
    """Whether it is a frame, or one column of one."""
    return bool(library_of(data)) or dependencies.is_pandas_series(data) or dependencies.is_polars_series(data)


def take_apart(data: Any, names: list[Hashable] | None, flat_rows: bool) -> Held:
    """The series in some data.

    Args:
        data: One series, a list of them, or an array with a first axis for them.
        names: The channels to take from a frame, if they are known.
        flat_rows: Whether an array with two axes is `(rows, steps)`, and not `(steps, channels)`.
    """
    is_list = isinstance(data, (list, tuple)) and not (data and isinstance(data[0], (Real, type(None))))
    if not (is_list or is_frame(data)):
        x = _numbers(data)
        if x.ndim == 3 or (x.ndim == 2 and flat_rows and x.shape[1] > 1):
            return Held(Ragged.of(torch.atleast_3d(x)), None, False, x.ndim == 2)
    items = data if is_list else [data]
    if not len(items):
        raise ValueError("the data has no rows")
    series = [_from_frame(item, names) if is_frame(item) else _numbers(item) for item in items]
    for position, one in enumerate(series):
        if one.ndim not in (1, 2) or not len(one) or one.shape[1:] != series[0].shape[1:]:
            raise ValueError(
                f"series {position} has the shape {tuple(one.shape)}, but each must be (steps, channels) or (steps,), "
                "with at least one step, and with the same channels as the first"
            )
    return Held(Ragged.of([one.reshape(len(one), -1) for one in series]), items, not is_list, series[0].ndim == 1)


def _numbers(values: Any) -> Tensor:
    is_plain_list = isinstance(values, (list, tuple)) and not (values and isinstance(values[0], Tensor))
    return take(as_array(np.array(values, float) if is_plain_list else values)).cpu()  # None becomes NaN


def _as_frame(item: Any) -> Any:
    return nw.from_native(item if library_of(item) else item.to_frame(), eager_only=True)


def channel_names(item: Any, ignored: set[str]) -> list[Hashable]:
    """The columns of a frame that are channels. Beside those it may have times."""
    frame, names = _as_frame(item), []
    for name, dtype in frame.schema.items():
        if str(name) in ignored:
            continue
        if dtype.is_numeric() or dtype == nw.Boolean:
            names.append(name)
        elif _times(frame.get_column(name)) is None:
            raise ValueError(
                f"the column {name!r} holds neither numbers nor times: convert it, or leave it out with "
                f"types={{{name!r}: 'ignore'}}. If it tells several series apart, pass a list with a frame for each"
            )
    if unknown := ignored - set(map(str, frame.columns)):
        raise ValueError(f"types names {sorted(unknown)}, but the columns are {frame.columns}")
    return names


def _own_names(frame: Any, names: list[Hashable] | None) -> list[Any]:
    """What this frame calls each channel."""
    if names is None:
        return channel_names(frame.to_native(), set())
    if len(names) == len(frame.columns) == 1:  # a single column may have lost its name
        return frame.columns
    return [frame.columns[position] for position in column_positions(frame.columns, names, spare=True)]


def _from_frame(item: Any, names: list[Hashable] | None) -> Tensor:
    frame = _as_frame(item)
    if not (own := _own_names(frame, names)):
        raise ValueError("the frame has no column of numbers")
    index = nw.maybe_get_index(frame)
    others = [frame.get_column(name) for name in frame.columns if name not in own]
    others += [] if index is None or index.nlevels > 1 else [nw.from_native(index.to_series(), series_only=True)]
    if (times := next((found for found in map(_times, others) if found is not None), None)) is not None:
        _check_times(times)
    return torch.from_numpy(np.stack([frame.get_column(name).cast(nw.Float64).to_numpy() for name in own], 1))


def _times(column: Any) -> np.ndarray | None:
    """A column's times, also if they are written as 2024-03-01 or 2024-03-01 14:00."""
    if column.dtype in (nw.Datetime, nw.Date):
        return (
            column.cast(nw.Datetime).dt.timestamp("us").to_numpy()
            if column.dtype == nw.Date
            else column.dt.timestamp("us").to_numpy()
        )
    if column.dtype.is_numeric() or not len(column) or "-" not in str(column.item(0))[1:]:
        return None
    try:
        return np.array(column.to_list(), "datetime64[us]").astype(np.int64)
    except ValueError, TypeError:
        return None


def _check_times(times: np.ndarray) -> None:
    gaps = np.diff(times)
    if not (gaps > 0).all():
        raise ValueError(
            f"the times do not rise at row {int((gaps > 0).argmin()) + 1}: sort the frame by time. If it holds several "
            "series, pass a list with a frame for each"
        )
    if len(gaps) and (gaps == (usual := np.median(gaps))).mean() >= REGULAR and (skips := gaps > 1.5 * usual).any():
        raise ValueError(
            f"the times are evenly spaced, but some are absent before row {int(skips.argmax()) + 1}: add them as rows "
            "of NaN, as pandas' asfreq does. To have the rows follow each other as they are, leave the times out"
        )


def _into_frame(item: Any, row: Tensor, names: list[Hashable] | None, only_holes: bool) -> Any:
    frame = _as_frame(item)
    columns = [
        nw.new_series(name, values.double().numpy(), backend=frame.implementation)
        for name, values in zip(_own_names(frame, names), row.T, strict=True)
        if not only_holes or np.isnan(frame.get_column(name).cast(nw.Float64).to_numpy()).any()
    ]
    if dependencies.is_pandas_dataframe(found := frame.to_native()):  # narwhals would align them by its index
        found = found.copy()
        for column in columns:
            found[column.name] = column.to_numpy()
    else:
        found = frame.with_columns(columns).to_native()
    if library_of(item):
        return found
    return found.iloc[:, 0].rename(item.name) if dependencies.is_pandas_series(item) else found.to_series()


def new_frame(row: Tensor, names: list[Hashable], library: str) -> Any:
    return nw.from_dict(dict(zip(names, row.double().T.numpy(), strict=True)), backend=library).to_native()  # type: ignore[arg-type]
