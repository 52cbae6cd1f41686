"""Arrays of every kind behind one interface. Sparse matrices are recognised, and their library never imported."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .domain import unwrapped
from .ragged import Ragged

_NARROW = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.float16, torch.bfloat16, torch.float32)


class Named:
    """Numbers in columns that have names, as a domain's `unwrap` may give them."""

    names: list[Hashable] | None
    #: Whether it may have more columns than the model. Results then follow its order, so that they can be put into it.
    spare = False

    def array(self, columns: list[Hashable] | None, spare: bool) -> Any:
        """As `as_array`."""
        raise NotImplementedError


def column_names(data: Any) -> list[Hashable] | None:
    """The names of the data's columns, if it has any."""
    return found.names if isinstance(found := unwrapped(data), Named) else None


def as_array(data: Any, columns: list[Hashable] | None = None, *, spare: bool = False) -> Any:
    """Something with a `shape` whose rows `take` can read. An array is not copied.

    Data with names is put in the order of `columns`. With `spare` it may have others too.
    """
    if isinstance(data, Ragged):
        return data
    data = unwrapped(data)
    if isinstance(data, Named):
        data = data.array(columns, spare or data.spare)
    elif isinstance(data, Tensor):
        data = data.detach() if data.layout == torch.strided else data.detach().to_sparse_coo().coalesce()
    elif hasattr(data, "tocsr"):
        data = data.tocsr()
    elif not isinstance(data, np.ndarray) and not hasattr(data, "toarray"):
        data = as_numpy(data)

    if data.is_complex() if isinstance(data, Tensor) else data.dtype.kind not in "biuf":
        found = "text" if getattr(data.dtype, "kind", "") in ("U", "S") else f"values of dtype {data.dtype}"
        raise TypeError(
            f"the data holds {found}, but must hold real numbers or booleans, in a tensor, an array, "
            "a DataFrame, a sparse matrix, a Dataset or a DataLoader. Read files with pandas or torchvision"
        )
    return data


def as_numpy(values: Any) -> np.ndarray:
    """`np.asarray`, also of a tensor or a list of them, on any device and with or without a gradient."""
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, (list, tuple)) and values and isinstance(values[0], Tensor):
        return np.asarray([as_numpy(value) for value in values])
    return np.asarray(values)


def take(array: Any, index: Tensor | None = None) -> Tensor:
    """Some or all rows as a new dense tensor: float32 if that holds the dtype exactly, else float64."""
    if isinstance(array, Ragged):
        return array.padded(index)
    if isinstance(array, Tensor):
        rows = array.clone() if index is None else array.index_select(0, index.to(array.device))
        return rows.to_dense().to(torch.float32 if rows.dtype in _NARROW or rows.is_mps else torch.float64)
    rows = array if index is None else array[index.numpy()]
    rows = rows.toarray() if hasattr(rows, "toarray") else rows
    rows = rows.astype(np.float32 if np.can_cast(rows.dtype, np.float32) else np.float64, order="C")
    return torch.from_numpy(np.asarray(np.ma.filled(rows, np.nan)))


def column_positions(names: list[Hashable], columns: list[Hashable], spare: bool = False) -> list[int]:
    """Where each of the model's `columns` stands among `names`. They are compared as text, as a CSV file has them."""
    names, columns = [str(name) for name in names], [str(name) for name in columns]
    if names == columns:
        return list(range(len(names)))
    lacking, extra = list(Counter(columns) - Counter(names)), list(Counter(names) - Counter(columns))
    if lacking or (extra and not spare):
        raise ValueError(
            "the columns differ from those that the model was fitted on: "
            f"missing {_some(lacking)}, unexpected {_some(extra)}"
        )
    where, counts = {name: position for position, name in enumerate(names)}, Counter(names)
    if repeated := [name for name in dict.fromkeys(columns) if counts[name] > 1]:
        raise ValueError(f"the columns are in another order and {_some(repeated)} repeat, so they cannot be matched")
    return [where[name] for name in columns]


def _some(names: list[Hashable]) -> str:
    return str(names[:12]) + (f" and {len(names) - 12:,} more" if len(names) > 12 else "")


def in_order_of(like: Any, x: Tensor, columns: list[Hashable] | None) -> Tensor:
    """Results in the order of the model's `columns`, put into that of any names of `like`. One that it lacks is NaN."""
    if not columns or (names := column_names(like)) is None or list(map(str, names)) == list(map(str, columns)):
        return x
    where = {str(column): position for position, column in enumerate(columns)}
    places = torch.tensor([where.get(str(name), -1) for name in names])
    return x[:, places].masked_fill_(places < 0, torch.nan)
