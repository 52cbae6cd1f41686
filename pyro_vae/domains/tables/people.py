"""Keeping the people in a table out of its samples: keys that stand for a person, and levels that few rows have."""

import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

import numpy as np

from .columns import Column, labels_of
from .frames import ColumnValues
from .guessing import ID_NAME

PEOPLE = 20  #: a column with fewer distinct values is taken for no key
FEW = 2  #: a text level that no more people have is never drawn

_PERSON = re.compile(
    r"(?i)(?<![a-z])(e?-?mail|phone|ssn|customer|client|user|patient|subject|person|participant|employee|member|student"
    r"|account|(first|last|full|user|sur)?_?name)(\W|_)?(no|nr|number)?$"
)
_EMAIL = re.compile(r"[^@\s]+@[^@\s]+\.\w+")


def suggests_a_person(name: Hashable) -> bool:
    return bool(ID_NAME.search(str(name)) or _PERSON.search(str(name)))


def owners(cells: ColumnValues) -> np.ndarray:
    """A number from 0 for each distinct value of an `id` column. Each hole gets one of its own."""
    known: dict[object, int] = {}
    labels = [(row,) if label is None else label for row, label in enumerate(labels_of(cells))]
    return np.array([known.setdefault(label, len(known)) for label in labels])


def protect(
    columns: Sequence[Column], x: np.ndarray, ids: Sequence[np.ndarray], typed: Collection[str]
) -> list[Column]:
    """The columns, with their `withheld` levels and which are `personal`. One that may be a person's key is an error.

    Args:
        columns: The modelled ones.
        x: Their numbers.
        ids: The `owners` by each `id` column. The one with the fewest is taken for the people.
        typed: The names that `types` has. The user has vouched for those, and for all that they decide.
    """
    person = min([np.arange(len(x)), *(found for found in ids if found.max() + 1 >= PEOPLE)], key=np.max)
    personal, first = _decided_by(person, x), np.unique(person, return_index=True)[1]
    once = np.where(personal & ~np.isin(np.arange(len(x)), first)[:, None], np.nan, x) if personal.any() else x
    _refuse_keys(columns, once, typed)

    protected = []
    for column, values, is_personal in zip(columns, x.T, personal.tolist(), strict=True):
        rare: list[int] = []
        if column.levels:
            seen = ~np.isnan(values)
            pairs = np.unique(person[seen].astype(np.int64) * len(column.levels) + values[seen].astype(np.int64))
            holders = np.bincount(pairs % len(column.levels), minlength=len(column.levels))
            rare = [k for k, level in enumerate(column.levels) if isinstance(level, str) and holders[k] <= FEW]
        if rare and len(rare) == len(column.levels):
            if len(rare) >= 10 and str(column.name) not in typed:
                raise column.error(f"may identify people, since at most {FEW} have each value: {_cure(column)}")
            rare = []
        protected.append(replace(column, withheld=tuple(rare), personal=is_personal))
    return protected


def _refuse_keys(columns: Sequence[Column], x: np.ndarray, typed: Collection[str]) -> None:
    distinct = [len(np.unique(values[~np.isnan(values)])) for values in x.T]
    filled = (~np.isnan(x)).sum(0)
    keys = [j for j, count in enumerate(distinct) if PEOPLE <= count <= 0.9 * filled[j]]
    vouched = np.array([str(column.name) in typed for column in columns])
    # The likeliest key is named first.
    for j in sorted(
        keys, key=lambda j: (not vouched[j], not _is_named(columns[j]), not columns[j].levels, -distinct[j])
    ):
        column, decided = columns[j], _decided_by(x[:, j], x)
        decided[j] = False
        if vouched[j]:
            vouched |= decided
            continue
        table = x[np.unique(x[:, j], return_index=True)[1]][: distinct[j]]
        if not column.levels:  # what mostly rises or falls with a number, as its square or a total does, says no more
            steps = np.diff(table, axis=0)
            rises, falls = (steps > 0).sum(0), (steps < 0).sum(0)
            decided &= np.minimum(rises, falls) > np.maximum(2, 0.3 * (rises + falls))
        if decided.any() and len(np.unique(np.nan_to_num(table[:, decided]), axis=0)) >= distinct[j] / 2:
            names = ", ".join(repr(columns[k].name) for k in np.flatnonzero(decided)[:4].tolist())
            raise column.error(f"may be the key of a person, since it repeats and decides {names}: {_cure(column)}")
        if _is_named(column):
            raise column.error(f"seems to identify people, whose rows it ties together: {_cure(column)}")


def _is_named(column: Column) -> bool:
    is_mail = bool(column.levels) and bool(_EMAIL.fullmatch(str(column.levels[-1]).strip()))
    return is_mail or (column.kind in ("category", "integer") and suggests_a_person(column.name))


def _cure(column: Column) -> str:
    name = repr(column.name)
    return (
        f"pass types={{{name}: 'id'}} for fresh values, as for any other column that names a person. "
        f"If samples may show its real values, pass types={{{name}: {column.kind!r}}}"
    )


def _decided_by(key: np.ndarray, x: np.ndarray, most: int = 4096) -> np.ndarray:
    """The columns on which rows with the same key agree, where rows taken at random would often differ."""
    order = np.argsort(key, kind="stable")
    pairs = np.flatnonzero(key[order[1:]] == key[order[:-1]])
    pairs = np.random.default_rng(0).permutation(pairs)[:most]
    one, other = x[order[pairs]], x[order[pairs + 1]]
    differ, by_chance = ((abs(one - rows) > 0).sum(0) for rows in (other, np.roll(other, 1, 0)))
    return (by_chance >= 10) & (differ <= by_chance / 20)
