"""The matrix of an AnnData, in memory or in a file. The library is recognised, and never imported."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ...data.containers import Named, column_positions


def is_annotated(data: Any) -> bool:
    return hasattr(type(data), "var_names")


class Annotated(Named):
    """An AnnData, whose genes are matched by name."""

    spare = True
    names: list[Hashable]

    def __init__(self, data: Any):
        self.data, self.names = data, list(data.var_names)

    def array(self, columns: list[Hashable] | None, spare: bool) -> Matrix:
        return Matrix(self.data, None if columns is None else column_positions(self.names, columns, spare))


class Matrix:
    """Some `columns` of an AnnData's `X`, or all. Rows are read only when they are asked for."""

    ndim = 2

    def __init__(self, data: Any, columns: list[int] | None):
        source = data.X
        if source is None:
            raise ValueError('the AnnData has no X: put the raw counts there, as by adata.X = adata.layers["counts"]')
        if getattr(source, "format", None) == "csc":  # stored by columns, a single row would take a pass over all
            source = (source.to_memory() if hasattr(source, "to_memory") else source).tocsr()
        self.source, self.dtype = source, source.dtype
        self.columns = None if columns == list(range(source.shape[1])) else columns
        self.shape = (source.shape[0], source.shape[1] if columns is None else len(columns))

    def __getitem__(self, index: np.ndarray) -> np.ndarray:
        rising, order = np.unique(index, return_inverse=True)  # HDF5 reads rows only in order
        together = len(rising) and rising[-1] - rising[0] + 1 == len(rising)
        rows = self.source[slice(int(rising[0]), int(rising[-1]) + 1) if together else rising]
        rows = (rows if self.columns is None else rows[:, self.columns])[order]
        return rows.toarray() if hasattr(rows, "toarray") else np.asarray(rows)

    def toarray(self) -> np.ndarray:
        return self[np.arange(self.shape[0])]
