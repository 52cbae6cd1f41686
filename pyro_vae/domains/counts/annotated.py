"""The matrix of an AnnData, in memory, in a file or in dask. Those libraries are recognised, and never imported."""

from collections.abc import Collection, Hashable
from functools import cached_property
from typing import Any

import numpy as np

from ...data.containers import Named, column_positions


def is_annotated(data: Any) -> bool:
    return hasattr(type(data), "var_names")


def is_lazy(data: Any) -> bool:
    """Whether it is a matrix that an AnnData has left in its file, or in dask."""
    return (hasattr(data, "to_memory") and hasattr(data, "format")) or (
        hasattr(data, "dask") and hasattr(data, "chunks") and data.ndim == 2
    )


class Annotated(Named):
    """An AnnData, whose genes are matched by name.

    Args:
        layer: Where the counts are, if not in `X`.
        optional: The genes that count as zero if it lacks them.
    """

    spare = True
    names: list[Hashable]

    def __init__(self, data: Any, layer: str | None = None, optional: Collection[Hashable] = ()):
        if hasattr(type(data), "mod"):
            raise TypeError(f"a MuData holds several matrices, {list(data.mod)}: pass one, as mdata[name]")
        self.data, self.names, self.layer, self.optional = data, list(data.var_names), layer, optional

    def array(self, columns: list[Hashable] | None, spare: bool) -> Matrix:
        layers = [name for name in self.data.layers if name is not None]
        if self.layer is not None and self.layer not in layers:
            raise ValueError(f"the model reads its counts from the layer {self.layer!r}, but the AnnData has {layers}")
        if (source := self.data.X if self.layer is None else self.data.layers[self.layer]) is None:
            raise ValueError(f"the AnnData has no X: name the layer of its raw counts, one of {layers}, as layer=...")
        absent = sorted(set(map(str, self.optional)) - set(map(str, self.names)))
        return Matrix(source, None if columns is None else column_positions([*self.names, *absent], columns, spare))


class Matrix:
    """Some `columns` of a matrix, or all. One past its last is zero. Rows are read only when they are asked for."""

    ndim = 2

    def __init__(self, source: Any, columns: list[int] | None = None):
        self.given, self.dtype = source, source.dtype
        self.columns = None if columns is None or columns == list(range(source.shape[1])) else np.array(columns)
        self.shape = (source.shape[0], source.shape[1] if columns is None else len(columns))

    @cached_property
    def source(self) -> Any:
        """A matrix whose rows are quick to reach. In dask, or stored by columns, one would take a pass over many."""
        source = self.given.compute() if hasattr(self.given, "dask") else self.given
        if getattr(source, "format", "csr") != "csr":
            return (source.to_memory() if hasattr(source, "to_memory") else source).tocsr()
        return source

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        rising, order = np.unique(index, return_inverse=True)  # HDF5 reads rows only in order
        together = len(rising) and rising[-1] - rising[0] + 1 == len(rising)
        rows = self.source[slice(int(rising[0]), int(rising[-1]) + 1) if together else rising]
        width = rows.shape[1]
        rows = (rows if self.columns is None else rows[:, self.columns.clip(max=width - 1)])[order]
        rows = rows.toarray() if hasattr(rows, "toarray") else np.asarray(rows)
        if self.columns is not None:
            rows[:, self.columns >= width] = 0
        return rows

    def toarray(self) -> np.ndarray:
        return self[np.arange(self.shape[0])]
