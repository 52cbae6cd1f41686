"""The columns of an AnnData's `obs` that give each cell its batch and its label."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ...data.containers import as_numpy
from ...data.labels import UNKNOWN, Name, class_names, names_in, text_of

FEW = 50  #: whole numbers with no more distinct values are taken for the batches' names
UNLABELLED = ("nan", "na", "none", "unknown", "unlabeled", "unlabelled", "unassigned")


@dataclass(frozen=True)
class Observations:
    """A cell's `y` is the position of its label, if there is a `label`, and then its `context`.

    Attributes:
        context: For each number, its column, and the batch of which it is the flag, or None if it is the column itself.
        label: The column of the labels.
        classes: Their names.
    """

    context: tuple[tuple[str, Name | None], ...] = ()
    label: str | None = None
    classes: tuple[Name, ...] = ()

    @classmethod
    def of(cls, obs: Any, batch: Sequence[str], label: str | None) -> Self:
        context: list[tuple[str, Name | None]] = []
        for name in batch:
            values = _batches(obs, name)
            is_amount = values.dtype.kind in "iuf" and str(obs[name].dtype) != "category"
            is_amount = is_amount and ((values % 1).any() or len(np.unique(values)) > FEW)
            context += [(name, None)] if is_amount else [(name, level) for level in _levels(values)]
        classes = () if label is None else tuple(_classes(_column(obs, label)))
        if label is not None and len(classes) < 2:
            raise ValueError(f"obs[{label!r}] has the labels {list(classes)}, and there must be two or more")
        return cls(tuple(context), label, classes)

    @property
    def batch(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.context))

    def extended(self, obs: Any) -> Self:
        """With the batches and labels that are new in `obs`."""
        known = {(name, text_of(level)) for name, level in self.context}
        categories = [name for name in self.batch if (name, None) not in known]
        found = [(name, level) for name in categories for level in _levels(_batches(obs, name))]
        labels = _classes(_column(obs, self.label)) if self.label and self.label in obs.columns else []
        return replace(
            self,
            context=(*self.context, *(pair for pair in found if (pair[0], text_of(pair[1])) not in known)),
            classes=(*self.classes, *(label for label in labels if text_of(label) not in map(text_of, self.classes))),
        )

    def read(self, obs: Any, count: int) -> np.ndarray:
        """Each cell's `y`. A label that the model lacks is unknown to it, as all are without their column."""
        columns = {name: _batches(obs, name) for name in self.batch}
        return self._encode(columns | {name: _column(obs, name) for name in obs.columns if name == self.label}, count)

    def read_given(self, y: Any) -> np.ndarray:
        """A dict by column or, where it is clear which is meant, the values alone. What it leaves out is NaN."""
        names = [*self.batch, *[self.label] * bool(self.label)]
        if not isinstance(y, Mapping):
            texts = set(map(text_of, as_numpy(y).reshape(-1).tolist()))
            is_label = texts <= set(map(text_of, self.classes))
            if is_label and texts & {text_of(level) for _, level in self.context}:
                raise ValueError(f"y names both a batch and a label: say which, in a dict with the keys {names}")
            if not is_label and len(self.batch) > 1:
                raise ValueError(f"the batch has several columns, so y must be a dict with some of the keys {names}")
            y = {self.label if is_label else self.batch[0]: y}
        if strange := y.keys() - set(names):
            raise ValueError(f"y has {sorted(strange)}, but the model's columns are {names}")
        columns = {name: as_numpy(values).reshape(-1) for name, values in y.items()}
        if self.label in columns and (
            new := set(map(text_of, _classes(columns[self.label]))) - set(map(text_of, self.classes))
        ):
            raise ValueError(f"y holds {new.pop()!r}, but the model's labels are {reprlib.repr(list(self.classes))}")
        return self._encode(columns, max(map(len, columns.values()), default=1))

    def _encode(self, columns: Mapping[Any, np.ndarray], count: int) -> np.ndarray:
        y = np.full((count, bool(self.label) + len(self.context)), np.nan)
        if self.label in columns:
            y[:, 0] = _positions(columns[self.label], self.classes)
        for name in filter(columns.__contains__, self.batch):
            own = {place: level for place, (of, level) in enumerate(self.context, bool(self.label)) if of == name}
            levels = [level for level in own.values() if level is not None]
            if not levels:
                y[:, list(own)] = columns[name].astype(np.float64)[:, None]
                continue
            if ((found := _positions(columns[name], levels)) == UNKNOWN).any():
                raise ValueError(
                    f"{name} holds {columns[name].tolist()[found.argmin()]!r}, but the model's batches are "
                    f"{reprlib.repr(levels)}: vae.extend(adata) gives a model that knows a new one"
                )
            y[:, list(own)] = found[:, None] == np.arange(len(levels))
        return y


def _column(obs: Any, name: str) -> np.ndarray:
    if name not in obs.columns:
        raise ValueError(f"obs has no column {name!r}, only {reprlib.repr(list(obs.columns))}")
    return np.asarray(obs[name])


def _batches(obs: Any, name: str) -> np.ndarray:
    values = _column(obs, name)
    if any(text_of(value) is None for value in set(values.tolist())):
        raise ValueError(
            f"obs[{name!r}] has holes, or values that are neither text nor numbers: each cell needs a batch"
        )
    return values


def _levels(values: np.ndarray) -> tuple[Name, ...]:
    return class_names(set(values.tolist()))


def _classes(values: np.ndarray) -> list[Name]:
    return [name for name in names_in(values) if str(name).strip().casefold() not in UNLABELLED]


def _positions(values: np.ndarray, names: Sequence[Name]) -> np.ndarray:
    known, cells = {text_of(name): position for position, name in enumerate(names)}, values.tolist()
    found = {cell: known.get(text_of(cell), UNKNOWN) for cell in set(cells)}
    return np.array([found[cell] for cell in cells])
