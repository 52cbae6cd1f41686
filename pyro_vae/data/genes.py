"""Counts whose columns have names, such as genes or words."""

import reprlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..files import pack, unpack
from .containers import as_array, column_names, column_positions
from .layout import Layout


@dataclass(frozen=True, repr=False)
class Genes(Layout):
    """Columns are matched by name, where the data has names. Those that the model lacks are left out."""

    genes: tuple[Hashable, ...]

    def __repr__(self) -> str:
        return f"  {len(self.genes):,} named columns: {reprlib.repr(list(self.genes))}"

    @property
    def names(self) -> list[Hashable]:
        return list(self.genes)

    def read(self, data: Any) -> Any:
        return as_array(data, self.names, spare=True)

    def restore(self, x: Tensor, like: Any = None, *, filled: bool = False) -> Tensor:
        return self.restore_cells(x, like)

    def restore_cells(self, x: Tensor, like: Any = None) -> Tensor:
        """The columns in the order that `like` has them, so that the result can become one of its layers."""
        if (given := column_names(like)) is None:
            return x
        places = column_positions(given, self.names, spare=True)
        return x if places == sorted(places) else x[:, sorted(range(len(places)), key=places.__getitem__)]

    def describe(self) -> dict[str, Any]:
        return {"genes": [pack(name) for name in self.genes]}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> "Genes":
        return cls(tuple(unpack(name, {}) for name in description["genes"]))
