"""Classes that have names."""

import reprlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .containers import as_numpy

Name = str | int | float | bool


def class_names(classes: Iterable[Any]) -> tuple[Name, ...]:
    """The names in the argument `classes`, checked."""
    names = sorted(classes, key=str) if isinstance(classes, (set, frozenset)) else list(classes)
    names = [name.item() if isinstance(name, (np.generic, Tensor)) else name for name in names]
    odd = [name for name in names if not isinstance(name, Name) or text_of(name) is None]
    if odd or not names:
        raise ValueError(f"classes must be a count, or a list of names that are text or numbers, not {odd or names!r}")
    if repeated := [text for text, count in Counter(map(text_of, names)).items() if count > 1]:
        raise ValueError(f"classes has the name {repeated[0]!r} more than once: pass each name once, as sorted(set(y))")
    return tuple(names)


def positions(y: Any, names: tuple[Name, ...]) -> Tensor:
    """Where each label stands among the names. If none of those is a number, a label may also be that position."""
    values = as_numpy(y)
    if values.dtype.kind in "iuf" and not any(str(name).lstrip("-").replace(".", "", 1).isdigit() for name in names):
        return torch.tensor(values.astype(np.float32))
    known: dict[str | None, int] = {text_of(name): position for position, name in enumerate(names)}
    labels = values.reshape(-1).tolist()
    found = {label: known.get(text_of(label)) for label in set(labels)}
    if unknown := [label for label, position in found.items() if position is None]:
        raise ValueError(f"y holds {unknown[0]!r}, but the model's classes are {reprlib.repr(list(names))}")
    return torch.tensor([found[label] for label in labels], dtype=torch.float32).reshape(values.shape)


def text_of(label: Any) -> str | None:
    """A label as text, so that 7, 7.0 and "7" are one. A missing label has none."""
    label = label.item() if isinstance(label, (np.generic, Tensor)) else label
    if isinstance(label, float):
        return None if label != label else str(int(label)) if label.is_integer() else str(label)
    return label.decode() if isinstance(label, bytes) else str(label) if isinstance(label, Name) else None
