"""A frame as plain numbers, for a model with another decoder than `table`, and for a context."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ...data.containers import Named, column_positions
from . import frames


class NumericFrame(Named):
    """A frame of any library, or a pandas Series: one column, or one row whose index names the columns."""

    def __init__(self, data: Any):
        self.data, self.names = data, None
        if not frames.is_pandas_series(data):
            self.names = list(data.column_names if frames.library_of(data) == "pyarrow" else data.columns)

    def array(self, columns: list[Hashable] | None, spare: bool) -> np.ndarray:
        if self.names is None:
            is_row = columns is not None and len(columns) > 1
            return (
                NumericFrame(self.data.to_frame().T).array(columns, spare)
                if is_row
                else _numbers(self.data.name, self.data)
            )
        given = frames.columns_of(self.data)
        positions = range(len(given)) if columns is None else column_positions(self.names, columns, spare)
        return np.stack([_numbers(*given[position]) for position in positions]).T


def _numbers(name: Hashable, column: Any) -> np.ndarray:
    """Objects that are numbers, such as decimals or booleans beside None, are fine."""
    if (values := np.asarray(column)).dtype.kind in "biuf":
        return values
    found = frames.values_of(column)
    for value in frames.python_values(column) if found.values.dtype.kind != "f" else ():
        if not isinstance(value, (int, float, np.bool_)):
            raise TypeError(
                f"column {name!r} holds {'text' if isinstance(value, str) else type(value).__name__} such as "
                f"{value!r}: build the model with VAE.from_data(frame), which takes columns of every kind"
            )
    return found.values.astype(np.float64)
