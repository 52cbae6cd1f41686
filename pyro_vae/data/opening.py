"""Which kind of rows suits a container."""

from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from ..datasets import DynamicImages
from .loaders import Items, Stream
from .rows import Arrays, Rows
from .schema import Schema


def open_rows(data: Any, schema: Schema) -> Rows:
    """The rows of any container."""
    if isinstance(data, DataLoader):
        if isinstance(data.dataset, IterableDataset) or data.batch_sampler is None:
            return Stream(schema, data)
        return Items(schema, data.dataset, data)
    if isinstance(data, IterableDataset):
        return Stream(schema, data)
    if isinstance(data, Dataset):
        source: Any = data
        index = torch.arange(len(source))
        while type(source) is Subset:
            source, index = source.dataset, torch.as_tensor(source.indices, dtype=torch.long)[index]
        # A subclass with a __getitem__ of its own may augment, so its tensors are not the data.
        if type(source).__getitem__ not in (TensorDataset.__getitem__, DynamicImages.__getitem__):
            return Items(schema, data)
        x, y = (*source.tensors, None)[:2]
        rows = Arrays(schema, x, y, redraw=isinstance(source, DynamicImages))
        rows.index = rows.index[index]
        return rows
    return Arrays(schema, *data) if _is_pair(data) else Arrays(schema, data)


def _is_pair(data: Any) -> bool:
    """Whether this is `(x, y)`, or the list `[x, y]` that a loader yields, rather than two rows."""
    if not isinstance(data, (tuple, list)) or len(data) != 2 or not hasattr(data[0], "shape"):
        return False
    return isinstance(data, tuple) or data[0].shape != getattr(data[1], "shape", None)
