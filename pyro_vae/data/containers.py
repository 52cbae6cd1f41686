"""Arrays of every kind behind one interface. Libraries of frames and sparse matrices are recognised, never imported."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .annotated import Matrix, is_annotated

_NARROW = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.float16, torch.bfloat16, torch.float32)


def column_names(data: Any) -> list[Hashable] | None:
    """The column names of a pandas, polars or pyarrow frame or of an AnnData, or None for any other container."""
    if is_annotated(data):
        return list(data.var_names)
    # pyarrow's `columns` are the values, and pandas makes an attribute of any name in the data.
    names = getattr(data, "column_names" if hasattr(type(data), "column_names") else "columns", None)
    return None if names is None or getattr(data, "ndim", 2) != 2 else list(names)


def as_array(data: Any, columns: list[Hashable] | None = None, *, spare: bool = False) -> Any:
    """Something with a `shape` whose rows `take` can read. Only a DataFrame or a list is copied.

    Data with names is put in the order of `columns`. With `spare` it may have others too.
    """
    if is_annotated(data):
        data = Matrix(data, None if columns is None else column_positions(list(data.var_names), columns, spare))
    elif isinstance(data, Tensor):
        data = data.detach() if data.layout == torch.strided else data.detach().to_sparse_coo().coalesce()
    elif hasattr(data, "tocsr"):
        data = data.tocsr()
    elif hasattr(data, "iloc"):
        data = _from_pandas(data, columns, spare)
    elif names := column_names(data):
        names = names if columns is None else [names[k] for k in column_positions(names, columns, spare)]
        data = np.stack([_numbers(name, np.asarray(data[name])) for name in names], 1)
    elif not isinstance(data, (np.ndarray, Matrix)):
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


def _from_pandas(data: Any, columns: list[Hashable] | None, spare: bool = False) -> np.ndarray:
    if data.ndim == 1:  # one column, or one row whose index names the columns
        if columns is not None and len(columns) > 1:
            return _from_pandas(data.to_frame().T, columns, spare)
        return _from_pandas(data.to_frame(), None)[:, 0]
    if columns is not None:
        data = data.iloc[:, column_positions(list(data.columns), columns, spare)]
    narrow = all(dtype == np.float32 for dtype in data.dtypes)
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in data.dtypes):
        return data.to_numpy(np.float32 if narrow else np.float64, copy=True)
    array = np.full(data.shape, np.nan, np.float32 if narrow else np.float64)
    for position, (name, column) in enumerate(data.items()):
        numeric = getattr(column.dtype, "categories", column).dtype.kind in "biuf"
        values = column.dropna().to_numpy(array.dtype if numeric else object)
        array[column.notna().to_numpy(bool), position] = _numbers(name, values)
    return array


def _numbers(name: Hashable, values: np.ndarray) -> np.ndarray:
    """A column as numbers. Objects that are numbers, such as decimals or booleans beside None, are fine."""
    if values.dtype.kind in "biuf":
        return values
    for value in values:
        if value is not None and (
            isinstance(value, (str, np.datetime64, np.timedelta64)) or not hasattr(value, "__float__")
        ):
            raise TypeError(
                f"column {name!r} holds {'text' if isinstance(value, str) else type(value).__name__} such as "
                f"{value!r}: build the model with VAE.from_data(frame), which takes columns of every kind"
            )
    return values.astype(np.float64)
