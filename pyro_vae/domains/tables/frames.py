"""The columns of pandas, polars and pyarrow frames as NumPy arrays, and back. Narwhals does what they share."""

import io
import re
import sys
from collections.abc import Callable, Hashable, Iterable
from datetime import UTC, date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import reduce
from numbers import Integral, Real
from typing import Any, NamedTuple
from uuid import UUID

import narwhals as nw
import numpy as np
from narwhals import dependencies

from ...data.labels import Name, text_of


class ColumnValues(NamedTuple):
    """A column's values, as float64, datetime64, timedelta64 or objects. A hole is NaN, NaT or None."""

    values: np.ndarray
    zone: str | None = None  #: if they have one, the times are in UTC
    #: If they came as objects: date, time, decimal, uuid, an enum's name, or long for huge integers.
    form: str | None = None

    def holes(self) -> np.ndarray:
        return np.equal(self.values, None) if self.values.dtype == object else np.isnan(self.values)


def library_of(data: Any) -> str | None:
    """The library of a frame, or None for anything else."""
    if dependencies.is_polars_lazyframe(data):
        raise TypeError("the data is a LazyFrame: call .collect() on it first")
    if dependencies.is_pandas_dataframe(data):
        return "pandas"
    return (
        "polars"
        if dependencies.is_polars_dataframe(data)
        else "pyarrow"
        if dependencies.is_pyarrow_table(data)
        else None
    )


def is_pandas_series(data: Any) -> bool:
    return dependencies.is_pandas_series(data)


def columns_of(frame: Any) -> list[tuple[Hashable, Any]]:
    """Each column with its name. They are taken by position, since pandas allows any names, and repeats."""
    if library_of(frame) == "pandas":
        return [(name, _ordinary(column)) for name, column in frame.items()]
    if library_of(frame) == "polars":
        return [(column.name, column) for column in frame.get_columns()]
    return list(zip(frame.column_names, frame.columns, strict=True))


def _ordinary(column: Any) -> Any:
    """A pandas column that is dense, and whose time zone every library knows by its name."""
    column = column.sparse.to_dense() if hasattr(column.dtype, "fill_value") else column
    zone = getattr(column.dtype, "tz", None)
    if not type(zone).__module__.startswith("dateutil"):
        return column
    named = re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?([A-Z].*)'\)", repr(zone))
    return column.dt.tz_convert(named[1] if named else "UTC")


def without_unused_levels(column: Any) -> Any:
    """The column with a dtype that names only values that it holds."""
    if hasattr(column.dtype if hasattr(column, "iloc") else None, "categories"):
        return column.cat.remove_unused_categories()
    series = _series(column)
    if not isinstance(series.dtype, nw.Enum):
        return column
    used = set(series.unique().to_list())
    return (
        series.cast(nw.String).cast(nw.Enum([level for level in series.dtype.categories if level in used])).to_native()
    )


def is_categorical(column: Any) -> bool:
    return _series(column).dtype in (nw.Categorical, nw.Enum)


def _series(column: Any) -> nw.Series:
    return nw.from_native(column.rename("cells") if hasattr(column, "iloc") else column, series_only=True)


def python_values(column: Any) -> list[Any]:
    """Its values, without the holes."""
    return _series(column).drop_nulls().to_list()


def values_of(column: Any) -> ColumnValues:
    series = _series(column)
    dtype = series.dtype
    is_long = dtype.is_integer() and series.count() > 0 and max(-int(series.min()), int(series.max())) > 2**53
    if (dtype.is_integer() and not is_long) or dtype.is_float():
        return ColumnValues(series.cast(nw.Float64).to_numpy().astype(np.float64, copy=False))
    if isinstance(dtype, (nw.Datetime, nw.Duration)):
        zone = getattr(dtype, "time_zone", None)
        times = (series.dt.convert_time_zone("UTC").dt.replace_time_zone(None) if zone else series).to_numpy()
        return (
            ColumnValues(times, zone)
            if times.dtype != object
            else from_objects(series.to_list(), series.is_null().to_numpy())
        )
    return from_objects(series.to_list(), series.is_null().to_numpy())


def from_objects(items: Iterable[Any], holes: Any = False) -> ColumnValues:
    """Python values as an array of the one kind that they all have, or else as they are."""
    values = np.fromiter(items, object)
    values[np.asarray(holes, bool)] = None
    present = ~ColumnValues(values).holes()
    kinds = set(map(type, values[present]))

    def all_are(*classes: type) -> bool:
        return all(issubclass(kind, classes) and kind is not bool for kind in kinds)

    if all_are(timedelta, np.timedelta64) and kinds:
        return ColumnValues(values.astype("timedelta64[us]"))
    if len(kinds) == 1 and all_are(Enum):
        (kind,) = kinds
        return ColumnValues(values, form=f"{kind.__module__}:{kind.__qualname__}")
    if all_are(UUID) and kinds:
        return ColumnValues(values, form="uuid")
    if all_are(time) and kinds and not any(value.tzinfo for value in values[present]):
        return ColumnValues(values, form="time")
    if all_are(Integral) and any(abs(int(value)) > 2**53 for value in values[present]):
        values[present] = list(map(int, values[present]))
        return ColumnValues(values, form="long")
    if all_are(Real, Decimal):
        return ColumnValues(values.astype(np.float64), form="decimal" if Decimal in kinds else None)
    if all_are(date, np.datetime64):
        zoned = {getattr(value, "tzinfo", None) is not None for value in values[present]}
        if zoned == {True}:
            values[present] = [value.astimezone(UTC).replace(tzinfo=None) for value in values[present]]
        if len(zoned) == 1:
            return ColumnValues(
                values.astype("datetime64[us]"), "UTC" if True in zoned else None, "date" if kinds == {date} else None
            )
    return ColumnValues(values)


def maker_of(form: str | None) -> Callable[[Any], Any]:
    """What turns a category's level back into the kind of object that it was."""
    if form in ("uuid", "time"):
        return UUID if form == "uuid" else time.fromisoformat
    module, is_enum, name = (form or "").partition(":")
    if not is_enum:
        return lambda level: level
    found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    if not (isinstance(found, type) and issubclass(found, Enum)):
        raise ImportError(f"a column holds the enum {name}: define it at the top of {module}, and import that first")
    return {plain(member): member for member in found}.__getitem__


def is_hole(value: Any) -> bool:
    """Whether it is None, NaN, NaT or pandas' NA. None of the last three equals itself."""
    return value is None or not any((value == value) is truth for truth in (True, np.True_))


def plain(label: Any) -> Name:
    """A label as JSON can hold it."""
    label = label.item() if isinstance(label, np.generic) else label
    label = label.value if isinstance(label, Enum) and isinstance(label, Name) else label
    return label if isinstance(label, Name) else text_of(label) or str(label)


def dtype_of(column: Any) -> Any:
    """The column's exact dtype, as JSON."""
    if not hasattr(column, "iloc"):
        if not hasattr(column, "to_frame"):
            return _arrow_text(column.type)
        return column.clear().to_frame("cells").write_ipc(None).getvalue().hex()
    dtype = column.dtype
    if hasattr(dtype, "pyarrow_dtype"):
        return {"arrow": _arrow_text(dtype.pyarrow_dtype)}
    if not hasattr(dtype, "categories"):
        return f"string[{dtype.storage}]" if str(dtype) == "string" else str(dtype)
    levels = dtype.categories
    described = {"ordered": bool(dtype.ordered), "of": str(levels.dtype)}
    if hasattr(levels, "closed"):  # as pandas.cut makes them
        return described | {
            "levels": [[plain(end) for end in ends] for ends in levels.to_tuples()],
            "closed": levels.closed,
        }
    return described | {"levels": list(map(plain, levels))}


def _arrow_text(dtype: Any) -> str:
    import pyarrow

    return pyarrow.schema([("cells", dtype)]).serialize().to_pybytes().hex()


def make_column(library: str, cells: ColumnValues, dtype: Any) -> Any:
    """A column with the dtype that `dtype_of` described or, given None, with one that suits the cells."""
    make = {"pandas": _to_pandas, "polars": _to_polars, "pyarrow": _to_arrow}[library]
    column = make(cells, dtype)
    if cells.values.dtype.kind == "f" and _series(column).dtype.is_integer():
        kept = values_of(column).values.astype(np.float64)
        if not np.array_equal(kept, cells.values, equal_nan=True):  # its dtype is too small, and they have wrapped
            return _series(make(cells, None)).cast(nw.Int64 if not cells.holes().any() else nw.Float64).to_native()
    return column


def _to_arrow(cells: ColumnValues, described: str | None) -> Any:
    import pyarrow

    column = pyarrow.array(cells.values, from_pandas=True)
    if cells.zone:
        column = column.cast(pyarrow.timestamp("us", cells.zone))
    if described is not None:
        dtype = pyarrow.ipc.read_schema(pyarrow.py_buffer(bytes.fromhex(described))).types[0]
        if pyarrow.types.is_dictionary(dtype):
            column = column.cast(dtype.value_type, safe=False).dictionary_encode()
        column = pyarrow.nulls(len(column)) if pyarrow.types.is_null(dtype) else column.cast(dtype, safe=False)
    return pyarrow.chunked_array([column])


def _to_polars(cells: ColumnValues, described: str | None) -> Any:
    import polars

    values = cells.values
    column = polars.Series(values.tolist() if values.dtype == object else values, nan_to_null=True, strict=False)
    if cells.zone:
        column = column.dt.replace_time_zone("UTC").dt.convert_time_zone(cells.zone)
    if described is None:
        return column
    dtype = polars.read_ipc(io.BytesIO(bytes.fromhex(described))).dtypes[0]
    return column if dtype == polars.Object else column.cast(dtype, strict=not dtype.is_integer())


def _to_pandas(cells: ColumnValues, described: Any) -> Any:
    import pandas

    if isinstance(described, dict) and "arrow" in described:
        return pandas.Series(pandas.arrays.ArrowExtensionArray(_to_arrow(cells, described["arrow"])))
    if isinstance(described, dict):
        return pandas.Series(_to_categorical(cells, described))
    column = pandas.Series(cells.values, dtype=object if cells.values.dtype == object else None)
    if cells.zone:
        column = column.dt.tz_localize("UTC").dt.tz_convert(cells.zone)
    if described is None:
        return column.infer_objects()
    holes = cells.holes()
    if not holes.any():
        return column.astype(described)
    # Some dtypes would turn a hole into "None" or False, and NumPy's integers cannot hold one.
    return column[~holes].astype(described).reindex(column.index)


def _to_categorical(cells: ColumnValues, described: dict[str, Any]) -> Any:
    import pandas

    if "closed" in described:
        levels = pandas.IntervalIndex.from_tuples(list(map(tuple, described["levels"])), described["closed"])
    else:
        levels = pandas.Index(described["levels"], dtype=object)
    levels = levels.astype(described["of"])
    codes, found = pandas.factorize(cells.values)
    known = {text_of(plain(level)): position for position, level in enumerate(levels)}
    if new := [label for label in found if text_of(plain(label)) not in known]:
        return _to_categorical(cells, described | {"levels": [*described["levels"], *map(plain, new)]})
    positions = np.array([*(known[text_of(plain(label))] for label in found), -1])
    return pandas.Categorical.from_codes(positions[codes], levels, described["ordered"])


def fill(column: Any, cells: ColumnValues) -> Any:
    """The column with its holes taken from `cells`. Its dtype and its other values stay exactly as they are."""
    series, holes = _series(column), values_of(column).holes()
    library = series.implementation.name.lower()
    if series.dtype.is_integer() and cells.values.dtype != object:
        cells = ColumnValues(cells.values.astype(np.float64).round())
    new = make_column(library, cells, dtype_of(column))
    if library == "pandas":
        return column.reset_index(drop=True).astype(new.dtype).mask(holes, new)
    return series.zip_with(nw.new_series("kept", ~holes, backend=library), _series(new)).to_native()


def make_frame(library: str, columns: list[tuple[Hashable, Any]], like: Any = None) -> Any:
    """A frame of these columns. With pandas it has the index of the frame that it is `like`."""
    names, values = [name for name, _ in columns], [column for _, column in columns]
    if library == "pyarrow":
        import pyarrow

        return pyarrow.table(values, names=list(map(str, names)))
    if library == "polars":
        import polars

        return polars.DataFrame(dict(zip(map(str, names), values, strict=True)))
    import pandas

    frame = pandas.concat([column.reset_index(drop=True) for column in values], axis=1, ignore_index=True)
    if like is None:
        return frame.set_axis(pandas.Index(names), axis=1)
    return frame.set_axis(like.columns, axis=1).set_axis(like.index)
