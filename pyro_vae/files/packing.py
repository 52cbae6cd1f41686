"""Nested Python values as JSON, without pickle."""

from collections.abc import Mapping
from datetime import date, datetime
from typing import Any

import numpy as np
from torch import Tensor


def pack(value: Any, tensors: dict[str, Tensor] | None = None) -> Any:
    """JSON for nested Python values. An array is a tuple, and an object's one key names another type.

    Tensors are moved into `tensors`, and refused if there is none.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and tensors is not None:
        name = str(len(tensors))
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, date):
        return {"datetime" if isinstance(value, datetime) else "date": value.isoformat()}
    if isinstance(value, dict):
        return {"dict": pack(tuple(value.items()), tensors)}
    if isinstance(value, (tuple, list)):
        items = [pack(item, tensors) for item in value]
        return items if isinstance(value, tuple) else {"list": items}
    raise TypeError(f"a {type(value).__name__} cannot be saved without pickle")


def unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of `pack`."""
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"date": text}:
            return date.fromisoformat(text)
        case {"datetime": text}:
            return datetime.fromisoformat(text)
        case {"dict": items}:
            return dict(unpack(items, tensors))
        case {"list": items}:
            return list(unpack(items, tensors))
        case list():
            return tuple(unpack(item, tensors) for item in value)
    return value


def is_plain(value: Any) -> bool:
    """Whether the value can be saved as JSON and come back the same."""
    try:
        pack(value)
    except TypeError:
        return False
    return True
