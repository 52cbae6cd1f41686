"""What kind of column some cells are. Where a guess could be silently wrong, it is an error that names the cure."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any
from zoneinfo import available_timezones

import numpy as np

from ...data.labels import text_of
from .columns import ISO_TIME, SECOND, Column, labels_of, seconds_of
from .decoder.calendar import EPOCH, shift_clock
from .frames import ColumnValues, plain

TYPES = ("real", "integer", "category", "datetime", "id", "ignore")
MAX_LEVELS = 50_000

#: Numbers and dates as people and spreadsheets spell them, with any separators, currency or per cent sign.
_NUMBER = re.compile(
    r"""[='"(]*[-+−]?\s*(?:[$€£¥]|[A-Z]{3}\s)?\s*[-+−]?[.,]?\d[\d.,'’\s]*(?:[eE][-+]?\d+)?\s*(?:[%$€£¥]|\s[A-Z]{3})?[-)"]*"""
)
_MEASURE = re.compile(r"[-+]?[\d.,]+\s*([^\d\s]{1,6})")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"\d{{1,4}}([-/.])\d\d?\1\d{{2,4}}\b|\d{{4}}([-/.])\d\d?\2\d\b"
    rf"|\d\d?[-. ]+{_MONTH}[-., ]+\d\d|{_MONTH} \d\d?, \d\d",
    re.IGNORECASE,
)
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|index|key|uuid)$|^unnamed)|[a-z](Id|ID)$")


def guess_column(name: Hashable, cells: ColumnValues, wanted: str | None, *, categorical: bool, dtype: Any) -> Column:
    """The column that these cells are.

    Args:
        name: Its name.
        cells: Its cells.
        wanted: The user's entry in `types`.
        categorical: Its dtype says that it is a category.
        dtype: What `dtype_of` gave.
    """
    if wanted == "ignore":
        return Column(name, wanted)
    holes, stored = cells.holes(), cells.values.dtype.kind
    if wanted == "id":
        return _as_id(name, cells, None if categorical else dtype)
    column = Column(name, wanted or "real", holes=float(holes.mean()), zone=cells.zone, form=cells.form, dtype=dtype)
    if holes.all():
        return replace(column, kind="empty")
    kind = wanted or ("category" if categorical else {"f": "real", "M": "datetime", "m": "duration"}.get(stored))
    if not kind and (cells.form == "time" or (cells.form == "long" and _round_apart(cells))):
        kind = "duration" if cells.form == "time" else "integer"
    kind = kind or _kind_of_labels(column, Counter(_hashable(column, cells)))
    column = replace(column, kind=kind)
    if kind == "category":
        return _with_levels(column, cells)
    if cells.form == "long":
        present = cells.values[~holes]
        column = replace(column, ends=(str(present.min()), str(present.max())))
    if categorical or (stored == "O" and kind != "datetime" and cells.form not in ("long", "time")):
        column = replace(column, dtype=None)  # it is given back as what it now is
    if kind == "datetime":
        return _with_clock(column, cells)
    values = column.encode(cells)[~holes]
    if np.isinf(values).any():
        raise column.error("holds infinity: replace it, with NaN if it stands for a missing value")
    whole = kind != "duration" and bool((values == values.round()).all())
    if wanted == "integer" and not whole:
        raise column.error(
            f"holds {values[values != values.round()][0]}, which is no integer: round it, or call it real"
        )
    if wanted == "real" and whole:
        return replace(column, dtype=None)
    if whole and not wanted and _seems_an_id(name, values):
        raise column.error(f"seems to number the rows: {_cure(column, 'integer')}")
    return replace(column, kind="integer") if whole else column


def _as_id(name: Hashable, cells: ColumnValues, dtype: Any) -> Column:
    """Fresh numbers start above the real ones."""
    if cells.values.dtype.kind in "Mm":
        raise Column(name, "id").error("holds times, which cannot be made afresh: call it 'ignore' or 'datetime'")
    if cells.values.dtype == object and cells.form != "long":
        return Column(name, "id", form="uuid" if cells.form == "uuid" else "text", dtype=dtype)
    largest = max(cells.values[~cells.holes()].tolist(), default=0)
    return Column(name, "id", ends=("0", str(int(largest) if abs(largest) < 2**52 else 0)), dtype=dtype)


def _round_apart(cells: ColumnValues) -> bool:
    """Whether float64 holds these integers, but for the least and the greatest, which it keeps apart from the rest."""
    distinct = sorted(set(cells.values[~cells.holes()]))
    return len(set(map(float, distinct))) == len(distinct) > 2 and all(abs(value) <= 2**53 for value in distinct[1:-1])


def _cure(column: Column, kind: str) -> str:
    return (
        f"leave it out with types={{{column.name!r}: 'ignore'}}, get fresh values with 'id', "
        f"or keep it with types={{{column.name!r}: {kind!r}}}"
    )


def _seems_an_id(name: Hashable, values: np.ndarray) -> bool:
    span, named = np.ptp(values) + 1, bool(ID_NAME.search(str(name)))
    consecutive = len(values) >= 50 and span <= 1.1 * len(values)
    return len(values) >= 10 and (named or consecutive) and len(np.unique(values)) == len(values)


def _hashable(column: Column, cells: ColumnValues) -> list[Any]:
    labels = [label for label in labels_of(cells) if label is not None]
    if odd := [kind for kind in set(map(type, labels)) if kind.__hash__ is None]:
        raise column.error(
            f"holds a {odd[0].__name__} in a cell: unpack it, or pass types={{{column.name!r}: 'ignore'}}"
        )
    return labels


def _kind_of_labels(column: Column, counts: Counter) -> str:
    rows, texts = counts.total(), {label: str(plain(label)).strip() for label in counts}
    if all(map(ISO_TIME.fullmatch, texts.values())):
        return "datetime"
    keep = f"If the labels are right as they are, pass types={{{column.name!r}: 'category'}}"
    dates = [label for label, text in texts.items() if _DATE.match(text)]
    if sum(counts[label] for label in dates) > rows / 2:
        odd = next(label for label in counts if not ISO_TIME.fullmatch(texts[label]))
        raise column.error(
            f"holds dates as text, and {odd!r} is not in the ISO order: parse them, as by pandas.to_datetime. {keep}"
        )
    # Digits alone, as in a postal code, were made text on purpose. A label such as "3+" shows the same.
    others = [label for label, text in texts.items() if not _NUMBER.fullmatch(text)]
    odd_ones = others or [label for label, text in texts.items() if not text.isdigit()]
    labelled = len(counts) <= 30 and others and all(re.search(r"\d", texts[label]) for label in others)
    if (
        odd_ones
        and not labelled
        and (sum(counts[label] for label in others) < rows / 2 or len(others) < len(counts) / 10)
    ):
        raise column.error(
            f"holds numbers as text, such as {odd_ones[0]!r}: parse them, as by pandas.read_csv with na_values, "
            f"decimal and thousands. {keep}"
        )
    units = {found and found[1] for found in map(_MEASURE.fullmatch, texts.values())}
    if len(counts) > 20 and len(units) == 1 and None not in units:
        raise column.error(f"holds numbers with a unit, such as {next(iter(counts))!r}: take the unit off. {keep}")
    last = list(counts)[-1]
    if (
        counts[last] == 1
        and rows >= 10
        and texts[last].casefold().rstrip(":") in ("total", "totals", "sum", "grand total")
    ):
        raise column.error(f"has one {last!r}, so that row seems to add up the others: drop it. {keep}")
    single = sum(count == 1 for count in counts.values()) / rows
    wordy = np.mean([len(text.split()) for text in texts.values()]) > 5
    if (single > 0.9 and rows >= 10) or (single > (0.3 if wordy else 0.75) and rows >= 100):
        raise column.error(
            f"seems to be an ID or free text, since few of its values repeat: {_cure(column, 'category')}"
        )
    spellings: dict[str, Any] = {}
    for label, text in texts.items():
        text = " ".join(unicodedata.normalize("NFKC", text).split()).strip(".*_`\0")
        first = spellings.setdefault(text.casefold() if len(text) > 2 else text, label)  # "m" and "M" may well differ
        if first is not label:
            raise column.error(f"holds both {first!r} and {label!r}: spell them alike. {keep}")
    return "category"


def _with_levels(column: Column, cells: ColumnValues) -> Column:
    found = {text_of(label): label for label in map(plain, dict.fromkeys(_hashable(column, cells)))}
    if len(found) > MAX_LEVELS:
        raise column.error(
            f"has {len(found):,} levels, and the limit is {MAX_LEVELS:,}: merge the rare ones, or ignore it"
        )
    levels = [int(label) if isinstance(label, float) and label.is_integer() else label for label in found.values()]
    dtype = column.dtype if cells.values.dtype.kind not in "Mm" or isinstance(column.dtype, dict) else None
    return replace(column, levels=tuple(sorted(levels, key=lambda v: (isinstance(v, str), v))), zone=None, dtype=dtype)


def _with_clock(column: Column, cells: ColumnValues) -> Column:
    if cells.values.dtype == object:
        texts = {str(plain(value)).strip() for value in cells.values[~cells.holes()]}
        text, cells = max(sorted(texts), key=len), column.parse_times(cells)
        pattern = "%Y-%m-%d" + {10: "", 16: f"{text[10:11]}%H:%M"}.get(len(text), f"{text[10:11]}%H:%M:%S")
        pattern += ".%f" * ("." in text) + "+00:00" * bool(cells.zone)
        column = replace(column, zone=cells.zone, form=pattern)
    column.encode(cells)
    times = cells.values[~cells.holes()]
    column = replace(column, ends=(str(times.min()), str(times.max())) if ((times - EPOCH) % SECOND).any() else ())
    if cells.zone and cells.zone in available_timezones() - {"UTC"}:
        first = seconds_of(times)
        # Summer time takes local midnights off any even grid.
        if not (first % 900).any() and not (shift_clock(first, cells.zone, to_local=True) % 86400).any():
            return replace(column, local_days=True)
    return column
