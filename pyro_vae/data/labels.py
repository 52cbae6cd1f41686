"""Classes that have names, and labels that are not known."""

import reprlib
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .containers import as_numpy

Name = str | int | float | bool
UNKNOWN = -1  #: the position of a label that is not known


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
    """Where each label stands among the names, or `UNKNOWN`. If no name is a number, a label may be that position."""
    values = as_numpy(y)
    if values.dtype.kind in "biuf" if not names else values.dtype.kind in "iuf" and not any(map(_is_number, names)):
        return torch.tensor(np.ma.filled(y if np.ma.is_masked(y) else values, UNKNOWN).astype(np.float32))
    known: dict[str | None, float] = {None: UNKNOWN, str(UNKNOWN): UNKNOWN, "": UNKNOWN}
    known |= {text_of(name): position for position, name in enumerate(names)}
    labels = values.reshape(-1).tolist()
    found = {
        label: known.get(text_of(label), None if names or isinstance(label, str) else label) for label in set(labels)
    }
    if strange := [label for label, position in found.items() if position is None]:
        if not names:
            raise TypeError("y holds labels that are not numbers: build the VAE with their names, classes=[...]")
        raise ValueError(
            f"y holds {strange[0]!r}, but the model's classes are {reprlib.repr(list(names))}. None stands for an "
            "unknown label, and extend adds a class"
        )
    return torch.tensor([found[label] for label in labels], dtype=torch.float32).reshape(values.shape)


def names_in(y: Any) -> list[Name]:
    """The distinct labels of a column, in their order, without the unknown ones."""
    found = {text_of(label): label for label in set(as_numpy(y).reshape(-1).tolist())}
    kept = [label for text, label in found.items() if text not in (None, "", str(UNKNOWN))]
    return sorted(class_names(kept) if kept else (), key=lambda name: (isinstance(name, str), name))


def _is_number(name: Name) -> bool:
    return str(name).lstrip("-").replace(".", "", 1).isdigit()


def text_of(label: Any) -> str | None:
    """A label as text, so that 7, 7.0 and "7" are one. A missing label has none."""
    label = label.item() if isinstance(label, (np.generic, Tensor)) else label
    if isinstance(label, float):
        return None if label != label else str(int(label)) if label.is_integer() else str(label)
    return label.decode() if isinstance(label, bytes) else str(label) if isinstance(label, Name) else None
