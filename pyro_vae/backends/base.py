"""The interface of a back end."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor


class Backend:
    """Runs functions that take tensors, work in place on lasting tensors, and return nothing.

    Args:
        state: Gives the tensors that a function may change, which are put back after a trial run.
        compiles: Whether to compile the function for the largest of `sizes`.

    Attributes:
        sizes: The lengths of batch that are common enough to repay a recording.
    """

    def __init__(self, state: Callable[[], Iterable[Tensor]], compiles: bool):
        self.state, self.compiles = state, compiles
        self.sizes: Collection[int] = ()
        self.recordings: dict[Any, Callable] = {}

    def record(self, function: Callable, inputs: tuple[Tensor, ...]) -> Callable:
        """A faster function that does the same for inputs like these. It skips all Python inside."""
        raise NotImplementedError

    def fuses(self, rows: int) -> bool:
        """Whether a batch of this length is compiled, so that many small operations cost no more than a large one."""
        return self.compiles and rows == max(self.sizes, default=0)

    def compute(self, function: Callable, *inputs: Tensor) -> None:
        """Call the function, or its recording if the batch has a common size."""
        self._route(function, inputs)(*inputs)

    def launch(self, function: Callable, *inputs: Tensor, key: Any) -> None:
        """Call a function that calls `compute`, as one unit if the device can. An equal `key` means equal work."""
        function(*inputs)

    def forget(self) -> None:
        """Drop the recordings, as is needed once anything has changed that they take for granted."""
        self.compiles &= not self.recordings  # what has changed once may do so each epoch, and compiling is slow
        self.recordings = {}

    def _route(self, function: Callable, inputs: tuple[Tensor, ...]) -> Callable:
        if len(inputs[0]) not in self.sizes:
            return function
        key = (function, *signature(inputs))
        if key not in self.recordings:
            self.recordings[key] = self.record(function, inputs)
        return self.recordings[key]


def signature(tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
    return tuple((len(tensor), tensor.dtype) for tensor in tensors)
