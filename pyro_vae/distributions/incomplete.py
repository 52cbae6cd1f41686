"""The interface of a distribution whose cells depend on each other, and which deals with missing ones itself."""

from typing import Self

from torch import Tensor


class Incomplete:
    """Mixed into a distribution over whole rows, it lets a decoder go with `missing=True`, `impute` and `given`.

    Its `log_prob` takes rows that hold NaN. The other methods are called at the rows' embeddings. An
    `Independent` distribution over single cells needs none of this.
    """

    def leaving_out(self, cells: Tensor) -> Self:
        """The same distribution, whose `log_prob` ignores the cells that are true in this mask."""
        raise NotImplementedError

    def complete(self, x: Tensor, holes: bool = False) -> Tensor:
        """`x`, with its NaN cells drawn given the others. With `holes` a draw may be NaN, as in the data."""
        raise NotImplementedError

    def best_guess(self, x: Tensor) -> Tensor:
        """`x`, with one estimate for each NaN."""
        raise NotImplementedError

    def surprise(self, x: Tensor) -> Tensor:
        """How odd each cell is beside the others, in nats. `anomaly` takes off what is usual for its column."""
        raise NotImplementedError
