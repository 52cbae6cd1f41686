"""Which kind of rows suits a container."""

from collections.abc import Sized
from numbers import Real
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from ..datasets import DynamicImages
from ..runtime import CPU, seeded
from .batch import Batch
from .containers import as_array, take
from .domain import Domain, unwrapped
from .items import as_given, as_pair, collate, holds_items, is_item, mixed_shapes, refuse_unused_values
from .loaders import Items, Stream, listed
from .ragged import Ragged
from .rows import Arrays, RaggedRows, Rows
from .schema import Schema


def open_rows(data: Any, schema: Schema) -> Rows:
    """The rows of any container."""
    if schema.ragged:
        return _ragged_rows(data, schema)
    if isinstance(data, DataLoader):
        if isinstance(data.dataset, IterableDataset) or data.batch_sampler is None:
            return Stream(schema, data)
        return Items(schema, data.dataset, data)
    if isinstance(data, IterableDataset):
        return Stream(schema, data)
    if isinstance(data, Batch):
        return Arrays(schema, data.x, data.y, ready=True)
    if not schema.domain.array_like:
        return Items(schema, data) if isinstance(data, Dataset) else Arrays(schema, *as_given(data))
    if is_item(data):
        return open_rows(as_pair(data), schema)
    if not isinstance(data, Dataset) and holds_items(data):
        return open_rows(as_pair(data), schema) if is_pair(data) else Items(schema, data)
    if isinstance(data, tuple) and len(data) == 2 and holds_items(data[0]):
        return Items(schema, [(as_pair(x)[0], y) for x, y in zip(*data, strict=True)])
    if isinstance(data, tuple) and len(data) == 2 and isinstance(data[0], list) and data[0] and _shape(data[0][0]):
        data = as_array(data[0]), data[1]
    if isinstance(data, Dataset):
        source: Any = data
        index = torch.arange(len(source))
        while type(source) is Subset:
            source, index = source.dataset, torch.as_tensor(source.indices, dtype=torch.long, device=CPU)[index]
        # A subclass with a __getitem__ of its own may augment, so its tensors are not the data.
        if type(source).__getitem__ not in (TensorDataset.__getitem__, DynamicImages.__getitem__):
            return Items(schema, data)
        x, y = (*source.tensors, None)[:2]
        rows = Arrays(schema, x, y, redraw=isinstance(source, DynamicImages))
        rows.index = rows.index[index]
        return rows
    if not isinstance(data, (tuple, list)) or not data or not hasattr(data[0], "shape"):
        return Arrays(schema, data)
    shapes = [_shape(item) for item in data[:3]]
    several_rows = len(shapes[0]) > 0 and schema.fits(shapes[0][1:]) and not schema.fits(shapes[0])
    # A pair is `(x, y)`, or the list `[x, y]` that a loader yields. A list of like arrays is a list of rows.
    if len(data) == 2 and (isinstance(data, tuple) or several_rows or shapes[0] != shapes[1]):
        rows = Arrays(schema, *data)
        if schema.y_width or data[1] is None or _are_labels(data[1], rows):
            return rows
    elif not several_rows:
        if odd := next((_shape(row) for row in data if _shape(row) != shapes[0]), None):
            raise mixed_shapes(shapes[0], odd)
        return Arrays(schema, data)
    raise ValueError(
        f"the data is a {type(data).__name__} of arrays with the shapes {', '.join(map(str, shapes))}, which is not "
        "a pair (x, y) with one label for each row. Join pieces of data into one array first, with pandas.concat, "
        "torch.cat or torch.stack"
    )


def _ragged_rows(data: Any, schema: Schema) -> Rows:
    x, y = as_given(listed(data))
    rows = RaggedRows(schema, x, y, ready=isinstance(data, Batch))
    is_unused = y is not None and not schema.y_width
    if is_unused and not (isinstance(y, Real) or _shape(y)[:1] == (len(rows),)):
        raise ValueError("a tuple of two is a pair (x, y), but this y has no label for each row: pass rows in a list")
    return rows


def row_shape(data: Any, layout: Domain | None = None) -> tuple[int, ...]:
    """The shape of one row as it is held, or as a layout reads it. The data has several, and no `y` beside it."""
    if layout is not None and layout.ragged:
        rows = layout.read(listed(data)[0] if isinstance(data, (DataLoader, Dataset)) else data)
        return (max(1, int(rows.lengths.median())), *rows.shape[2:]) if isinstance(rows, Ragged) else rows.shape[1:]
    array_like, read = layout is None or layout.array_like, as_array if layout is None else layout.read
    batched = isinstance(data, DataLoader) and data.batch_sampler is not None
    if isinstance(data, (DataLoader, Dataset)) or (array_like and holds_items(data)):
        if isinstance(data, DataLoader) and batched and data.collate_fn is default_collate:
            data, batched = data.dataset, False
        with seeded(0):
            item = next(iter(data)) if isinstance(data, (DataLoader, IterableDataset)) else unwrapped(data)[0]
        if array_like:
            refuse_unused_values(item, batched=batched)
        split = as_pair if array_like else as_given
        data = split(item)[0] if batched else collate([item], split)[0]
    elif array_like and isinstance(data, list) and data and hasattr(data[0], "shape"):
        data = data[:1]
    return tuple(as_array(read(data)).shape[1:]) or (1,)


def is_pair(data: Any) -> bool:
    """Whether it is `(x, y)`, and not a tuple of two rows."""
    if not (isinstance(data, tuple) and len(data) == 2) or is_item(data[1]):
        return False
    first = data[0][0] if isinstance(data[0], list) and data[0] else data[0]
    return not isinstance(first, Real) and not isinstance(data[0], (tuple, str))


def looks_like_y(val: Any, rows: Rows) -> bool:
    """Whether what was passed as `val` is the labels of `rows`, as in scikit-learn's `fit(X, y)`."""
    shape = () if isinstance(val, (tuple, Dataset, DataLoader)) else _shape(val)
    if (
        not isinstance(rows, Arrays)
        or rows.schema.ragged
        or shape not in ((len(rows),), (len(rows), 1))
        or len(rows) == 1
    ):
        return False
    if isinstance(val, list) and _shape(val[0]):
        return False
    return not rows.schema.fits(()) or (_is_real(rows.x) and not _is_real(val))


def _are_labels(y: Any, rows: Arrays) -> bool:
    """Whether the second of a pair, which the model does not use, is one entry for each row and not more rows."""
    shape = _shape(y)
    if len(rows) == 1 and shape in ((), (1,)):
        return rows.x.ndim > 1 or not _is_real(y)
    if rows.lacked_axis:
        return False
    if shape[:1] != (len(rows),):
        return False
    if len(shape) == 1:
        return rows.x.ndim > 1 or not _is_real(y)
    return not rows.schema.fits(shape[1:])


def _shape(value: Any) -> tuple[int, ...]:
    if hasattr(value, "shape"):
        return tuple(value.shape)
    return (len(value),) if isinstance(value, Sized) and not isinstance(value, str) else ()


def _is_real(values: Any) -> bool:
    """Whether any of the values has a fraction, as no label does."""
    try:
        return bool((take(as_array(values)) % 1 > 0).any())
    except TypeError:
        return False
