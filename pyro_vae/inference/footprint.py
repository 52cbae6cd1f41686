"""How much memory a model takes for each row."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Footprint(TorchFunctionMode):
    """Watches a run on this many rows. A result that only happens to have such a size makes its figures too high.

    Attributes:
        width: The most numbers that any result holds for one row.
        peak: The most bytes that the results hold at one time, for one row.
    """

    def __init__(self, rows: int):
        super().__init__()
        self.rows, self.width, self.peak = rows, 1, 1
        self.alive: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not result.is_sparse and not result.numel() % self.rows:
            if result.ndim and len(result) == self.rows:
                self.width = max(self.width, result.numel() // self.rows)
            storage = result.untyped_storage()
            self.alive[storage] = storage.nbytes() // self.rows
            self.peak = max(self.peak, sum(self.alive.values()))
        return result
