"""The interfaces of distributions whose cells depend on each other. An `Independent` one needs none of this."""

from typing import Self

from torch import Tensor


class Incomplete:
    """Mixed into a distribution over rows whose `log_prob` takes NaN, it lets a decoder go with `missing=True`."""

    def given_holes(self, holes: Tensor, left_out: Tensor | None) -> Self:
        """The same distribution, ready for a row with these holes. Its `log_prob` ignores the cells `left_out`."""
        raise NotImplementedError

    def surprise(self, x: Tensor) -> Tensor:
        """How odd each cell is beside the others, in nats. `anomaly` takes off what is usual for its column."""
        raise NotImplementedError


class SelfCompleting(Incomplete):
    """One that finds missing cells from the others, with no need to weigh draws of z."""

    def complete(self, x: Tensor) -> Tensor:
        """`x`, with its NaN cells drawn given the others."""
        raise NotImplementedError

    def draw_given(self, x: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        """A draw in which the `given` columns are as in `x`, and its log importance weight, at draws from the prior."""
        raise NotImplementedError

    def best_guess(self, x: Tensor) -> Tensor:
        """`x`, with one estimate for each NaN."""
        raise NotImplementedError
