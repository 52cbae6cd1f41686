"""Finding the zeros and holes that another column decides, as no loan has no amount, and no spouse no age."""

import math
import reprlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ..columns import Column
from ..decoder.findings import Case
from ..decoder.measuring import find_fill_values

ROWS = 4000  #: how many rows are searched. What they suggest is sought again in all
EVIDENCE = 14  #: a rule counts if independent columns would keep it with a chance below exp(−this)
STEPS = 128  #: a number with more distinct values decides only by being zero. Any cut in it would be a guess
MOST = 512  #: only so many rules are kept, those with the most evidence


def find_exclusions(columns: Sequence[Column], x: np.ndarray) -> tuple[tuple[Case, Case], ...]:
    """The pairs of cases that no row has both of. The first is about a zero or a hole."""
    some = x[np.random.default_rng(0).permutation(len(x))[:ROWS]]
    rows = {"some": torch.from_numpy(np.asfortranarray(some)), "all": torch.from_numpy(x)}
    targets, deciders = [], []
    for j, column in enumerate(columns):
        distinct = np.unique(some[~np.isnan(some[:, j]), j])
        if np.isnan(some[:, j]).any():
            targets += [Case(j, "present"), Case(j, "missing")]
        if column.levels or not find_fill_values(distinct).any():
            deciders += [j] if column.levels or len(distinct) <= STEPS else []
            if column.kind != "datetime" and not column.levels and 0 in distinct:
                signed = np.nanmin(x[:, j]) < 0
                targets += [Case(j, "not zero")] if signed else [Case(j, "above", (0,)), Case(j, "at most", (0,))]

    def holds(case: Case, among: str) -> np.ndarray:
        return case.holds(rows[among], rows[among].isnan() if case.kind == "missing" else None).numpy()

    masks = np.array([holds(case, "some") for case in targets]).reshape(len(targets), len(some))
    together, counts = masks.astype(np.float32) @ masks.T.astype(np.float32), masks.sum(1)
    found: dict[frozenset[Case], tuple[float, tuple[Case, Case]]] = {}
    for own, mask, shared in zip(targets, masks, together, strict=True):
        if not 0 < mask.mean() < 1:
            continue
        worth = -math.log1p(-mask.mean())  # the evidence of each row that does not have this case
        others = [(targets[k], counts[k]) for k in np.flatnonzero((shared == 0) & (counts * worth > EVIDENCE))]
        everywhere = holds(own, "all") if len(x) > ROWS else mask
        others = [(case, count) for case, count in others if not (holds(case, "all") & everywhere).any()]
        for j in deciders:
            if any(_cases_apart(j, columns[j], some[:, j], mask, worth)):
                others += _cases_apart(
                    j, columns[j], *((x[:, j], everywhere) if len(x) > ROWS else (some[:, j], mask)), worth
                )
        for other, count in others:
            if other.column != own.column:
                found.setdefault(frozenset([own, other]), (count * worth, (own, other)))
    return tuple(pair for _, pair in sorted(found.values(), key=lambda item: -item[0])[:MOST])


def _cases_apart(
    j: int, column: Column, values: np.ndarray, mask: np.ndarray, worth: float
) -> Iterator[tuple[Case, int]]:
    """The common cases of a column that none of the rows of `mask` has, each with its number of rows."""
    present = ~np.isnan(values)
    values, inside = values[present], values[present & mask]
    if not len(inside):
        return
    if column.levels:
        counts, shared = (np.bincount(some.astype(int), minlength=len(column.levels)) for some in (values, inside))
        if len(levels := np.flatnonzero((shared == 0) & (counts * worth > EVIDENCE))):
            yield Case(j, "among", tuple(levels.tolist())), int(counts[levels].sum())
        return
    below, above = values[values < inside.min()], values[values > inside.max()]
    if len(below) * worth > EVIDENCE:
        yield Case(j, "at most", (float(below.max()),)), len(below)
    if len(above) * worth > EVIDENCE:
        yield Case(j, "above", (float(inside.max()),)), len(above)


def exclusion_in_words(pair: tuple[Case, Case], columns: Sequence[Column]) -> str:
    own, other = pair
    never = {"present": "missing", "missing": "never missing", "at most": "above 0"}.get(own.kind, "0")
    decider, case = columns[other.column], other.kind
    if other.kind == "among":
        levels = [decider.levels[int(level)] for level in other.values]
        case = repr(levels[0]) if len(levels) == 1 else f"one of {reprlib.repr(levels)[1:-1]}"
    elif other.values:
        case += f" {decider.decode(np.array(other.values)).values[0]}".removesuffix(".0")
    return f"{columns[own.column].name} is {never} where {decider.name} is {case}"
