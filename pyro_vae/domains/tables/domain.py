"""A table with named columns of several kinds."""

import json
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ...data import Display, Domain, Rows, register_domain
from ...data.containers import as_array, column_positions, take
from ...files import is_plain, pack, unpack
from ...registry import name_of
from ..arrays import for_columns
from . import frames, people
from .columns import KINDS, Column
from .decoder.calendar import Calendar
from .decoder.findings import Case, Findings, Order
from .frames import ColumnValues
from .guessing import TYPES, guess_column
from .numbers import NumericFrame
from .rules import find_rules, stated, stated_ties

_TUPLES = ("levels", "ends", "withheld")  #: the fields of a column that JSON has as lists
SHOWN = 40  #: the most rules that are printed


@register_domain("table")
@dataclass(frozen=True, repr=False)
class TableDomain(Domain):
    """The columns of a frame.

    Attributes:
        library: `pandas`, `polars` or `pyarrow`, or None for an array.
        columns: All of them, in their order.
        rules: The orders, calendars and exclusions that the modelled ones keep.
        ties: In words, those that follow exactly from others.
    """

    library: str | None
    columns: tuple[Column, ...]
    rules: Findings = field(default_factory=Findings)
    ties: tuple[str, ...] = ()

    array_like = True

    @classmethod
    def detect(  # type: ignore[override]
        cls, data: Any, arguments: dict[str, Any], named: bool, types: Mapping[Hashable, str] | None = None
    ) -> Self | None:
        if name_of(arguments.get("decoder")) in (None, "table"):
            return cls.of(data, types or {}) if named or types or frames.library_of(data) else None
        if types or named:
            raise ValueError(f"{'types' if types else 'that domain'} is for the table decoder: leave out one of them")
        return None

    def defaults(self, rows: Rows) -> dict[str, Any]:
        return for_columns(rows)

    @classmethod
    def of(cls, data: Any, types: Mapping[Hashable, str]) -> Self:
        """The table that a frame or a two-dimensional array is, with these `types` for some of its columns."""
        library, given = frames.library_of(data), _columns(data)
        wanted = {str(name): kind for name, kind in types.items()}
        if unknown := wanted.keys() - {str(name) for name, _ in given}:
            raise ValueError(f"types names {sorted(unknown)}, but the columns are {[name for name, _ in given]}")
        if odd := [kind for kind in wanted.values() if kind not in TYPES]:
            raise ValueError(f"each of types must be one of {', '.join(TYPES)}, not {odd[0]!r}")
        if not given or not len(given[0][1]):
            raise ValueError("the data has no rows" if given else "the data has no columns")
        if len(given) == 1 and any(mark in str(given[0][0]) for mark in ";\t|`") and not types:
            raise ValueError(f"the only column is {given[0][0]!r}, so the file seems misread: check its sep and header")
        columns: list[Column] = []
        x, count, ids = np.empty((len(given[0][1]), len(given)), order="F"), 0, []
        for name, column in given:
            kind = wanted.get(str(name))
            stored = {"categorical": False, "dtype": None}
            if library and kind != "ignore":
                stored = {
                    "categorical": frames.is_categorical(column),
                    "dtype": frames.dtype_of(frames.without_unused_levels(column)),
                }
            cells = ColumnValues(np.zeros(1)) if kind == "ignore" else _cells(column)
            columns.append(guess_column(name if is_plain(name) else str(name), cells, kind, **stored))  # type: ignore[arg-type]
            if kind == "id" or (kind == "ignore" and people.suggests_a_person(name)):
                ids.append(people.owners(cells if kind == "id" else _cells(column)))
            elif columns[-1].is_modelled:
                x[:, count], count = columns[-1].encode(cells), count + 1
        if not count:
            raise ValueError("every column is empty or ignored")
        x, modelled = x[:, :count], [column for column in columns if column.is_modelled]
        modelled = people.protect(modelled, x, ids, wanted)
        protected, ties = iter(modelled), tuple(words for words, _ in stated_ties(modelled, x))
        return cls(
            library, tuple(next(protected) if c.is_modelled else c for c in columns), find_rules(modelled, x), ties
        )

    @property
    def modelled(self) -> list[Column]:
        """The columns of the model's rows."""
        return [column for column in self.columns if column.is_modelled]

    @property
    def names(self) -> list[Hashable]:
        return [column.name for column in self.modelled]

    def __repr__(self) -> str:
        width = max(len(str(column.name)) for column in self.columns)
        lines = [f"  {c.name!s:<{width}}  {c.kind:<8}  {c.summary()}".rstrip() for c in self.columns]
        rules = [*self.ties, *(words for words, _ in stated(self.rules, self.modelled))]
        more = [f"and {len(rules) - SHOWN} more rules"] if len(rules) > SHOWN else []
        return "\n".join(lines + [f"  {words}" for words in rules[:SHOWN] + more])

    def offers(self) -> dict[str, Any]:
        """`categories` has each column's number of levels, or 0 if it is no category."""
        modelled = self.modelled
        return {
            "categories": tuple(len(column.levels) for column in modelled),
            "findings": replace(
                self.rules,
                withheld=tuple(column.withheld for column in modelled),
                personal=tuple(position for position, column in enumerate(modelled) if column.personal),
            ),
        }

    def display(self, position: int) -> Display:
        column = self.modelled[position]
        suffix = " s" if column.kind == "duration" else " UTC" if column.zone and not column.local_days else ""
        return Display(tuple(map(str, column.levels)), column.kind == "datetime", suffix)

    @staticmethod
    def unwrap(data: Any) -> Any:
        return NumericFrame(data) if frames.library_of(data) or frames.is_pandas_series(data) else data

    def read_given(self, position: int, values: list[Any]) -> np.ndarray:
        column = self.modelled[position]
        numbers = column.encode(frames.from_objects(values, list(map(frames.is_hole, values))))
        if not column.holes and np.isnan(numbers).any():
            raise column.error("has no holes, so it cannot be given one")
        if column.levels and (new := numbers == len(column.levels)).any():
            raise column.error(f"cannot be given {values[new.argmax()]!r}. {column.summary()}")
        if (rare := np.isin(numbers, column.withheld)).any():
            raise column.error(f"cannot be given {values[rare.argmax()]!r}: too few rows have it for it to be drawn")
        if column.kind == "integer" and (numbers % 1 > 0).any():
            raise column.error("holds integers, so it cannot be given a fraction")
        return numbers

    def trainable(self, x: Tensor) -> Tensor:
        """Which rows are worth training on. A level that the model lacks is an error, since it could not be learned."""
        for position, column in enumerate(self.modelled):
            if column.levels and (x[:, position] == len(column.levels)).any():
                raise column.error(
                    "has a level that is new to the model: give VAE.from_data all rows that you train on"
                )
        # Wholly empty lines are a leftover of spreadsheets, and would be drawn again. With few columns they are chance.
        return ~x.isnan().all(1) | (x.shape[1] < 4)

    def read(self, data: Any) -> np.ndarray:
        given, modelled = self._matched(data), self.modelled
        x = np.empty((len(given[0][2]), len(modelled)))
        for _, position, column in given:
            if position is not None:
                x[:, position] = modelled[position].encode(_cells(column))
        return x

    def _matched(self, data: Any) -> list[tuple[Hashable, int | None, Any]]:
        """The data's columns: each one's name, its position among the modelled ones, and itself."""
        if frames.is_pandas_series(data):  # one row, or the only column
            data = data.to_frame().T if len(self.columns) > 1 else data.to_frame(self.columns[0].name)
        given, names = _columns(data, len(self.columns)), self.names
        if frames.library_of(data):
            spare = {str(c.name) for c in self.columns if not c.is_modelled} - set(map(str, names))
            places = [k for k, (name, _) in enumerate(given) if str(name) not in spare]
            if [str(name) for name, _ in given] == [str(column.name) for column in self.columns]:
                places = [k for k, column in enumerate(self.columns) if column.is_modelled]
            places = [places[k] for k in column_positions([given[k][0] for k in places], names)]
        elif len(given) == len(self.columns):
            places = [k for k, column in enumerate(self.columns) if column.is_modelled]
        else:
            raise ValueError(f"the rows have {len(given)} columns, but the model's table has {len(self.columns)}")
        positions = {place: position for position, place in enumerate(places)}
        return [(name, positions.get(k), column) for k, (name, column) in enumerate(given)]

    def fill(self, x: Tensor, like: Any) -> Any:
        return self.restore(x, like, filled=True)

    def restore(self, x: Tensor, like: Any, *, filled: bool = False) -> Any:
        numbers, modelled, library = x.double().numpy(), self.modelled, frames.library_of(like)
        if library is None:
            return self._new_rows(numbers, like, filled)
        made = []
        for name, position, column in self._matched(like):
            holes = frames.values_of(column).holes() if filled and position is not None else None
            if position is not None and (holes is None or holes.all()):
                dtype = modelled[position].dtype if library == self.library else None
                column = frames.make_column(library, modelled[position].decode(numbers[:, position]), dtype)
            elif position is not None and holes is not None and holes.any():
                column = frames.fill(column, modelled[position].decode(np.where(holes, numbers[:, position], np.nan)))
            made.append((name, column))
        return frames.make_frame(library, made, like)

    def _new_rows(self, numbers: np.ndarray, like: Any, filled: bool) -> Any:
        """Rows in the table's own library. An ignored column is left out of a frame, and is NaN in an array."""
        values, nothing = iter(numbers.T), ColumnValues(np.full(len(numbers), np.nan))
        cells = [
            (c, c.decode(next(values)) if c.is_modelled else c.fresh(len(numbers)) if c.kind == "id" else nothing)
            for c in self.columns
        ]
        if self.library is None:
            rows = torch.from_numpy(np.stack([found.values.astype(np.float64) for _, found in cells], 1))
            given = take(as_array(like)).cpu().double().reshape(rows.shape) if filled and like is not None else rows
            return torch.where(given.isnan(), rows, given)
        made = [(c.name, frames.make_column(self.library, found, c.dtype)) for c, found in cells if c.kind != "ignore"]
        return frames.make_frame(self.library, made)

    def describe(self) -> dict[str, Any]:
        columns = [
            asdict(column) | {"name": pack(column.name)} | {key: list(getattr(column, key)) for key in _TUPLES}
            for column in self.columns
        ]
        rules = json.loads(json.dumps({key: getattr(self.rules, key) for key in ("orders", "calendars", "exclusions")}))
        return {"library": self.library, "columns": columns, "ties": list(self.ties), **rules}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        columns = [
            Column(**c | {"name": unpack(c["name"], {})} | {key: tuple(c[key]) for key in _TUPLES if key in c})
            for c in description["columns"]
        ]
        orders, calendars, pairs, ties = (
            _tuples(description.get(key, [])) for key in ("orders", "calendars", "exclusions", "ties")
        )
        rules = Findings(
            orders=tuple(Order(*order) for order in orders),
            calendars=tuple(Calendar(*calendar) for calendar in calendars),
            exclusions=tuple((Case(*own), Case(*other)) for own, other in pairs),
        )
        table = cls(description["library"], tuple(columns), rules, ties)
        if table.library not in (None, "pandas", "polars", "pyarrow"):
            raise ValueError(f"unknown library {table.library!r}")
        for column in table.columns:
            if column.kind not in KINDS or bool(column.levels) != (column.kind == "category"):
                raise column.error(f"has the kind {column.kind!r} and {len(column.levels)} levels")
            # What reads the rest of the description does so now. Its library need not be installed for that.
            with suppress(ImportError):
                cells = column.decode(np.zeros(1))
                if table.library and column.is_modelled:
                    frames.make_column(table.library, cells, column.dtype)
        return table


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _columns(data: Any, width: int | None = None) -> list[tuple[Hashable, Any]]:
    """The columns of a frame, or of an array, in which a single row of this `width` may lack the leading axis."""
    if frames.library_of(data):
        return frames.columns_of(data)
    array = data if isinstance(data, np.ndarray) and data.dtype == object else take(as_array(data)).cpu().numpy()
    if array.ndim < 2:
        array = array.reshape(1, -1) if width and width > 1 else array.reshape(-1, 1)
    return list(enumerate(array.reshape(len(array), -1).T))


def _cells(column: Any) -> ColumnValues:
    if not isinstance(column, np.ndarray):
        return frames.values_of(column)
    if column.dtype != object:
        return ColumnValues(column.astype(np.float64))
    return frames.from_objects(column, list(map(frames.is_hole, column)))
