"""The interface between a kind of container and the tensors of a model."""

from collections.abc import Hashable
from typing import Any, ClassVar

from torch import Tensor


class Layout:
    """How a user holds rows, where that differs from how the model takes them. `VAE.from_data` finds it."""

    kinds: ClassVar[dict[str, type["Layout"]]] = {}

    def __init_subclass__(cls) -> None:
        Layout.kinds[cls.__name__] = cls

    @property
    def names(self) -> list[Hashable] | None:
        """Those of the model's columns, if they have any."""
        return None

    def read(self, data: Any) -> Any:
        """The rows as an array that `take` can read."""
        raise NotImplementedError

    def convert(self, x: Tensor) -> Tensor:
        """Rows that were taken from that array, as the model takes them."""
        return x

    def check(self, x: Tensor) -> None:
        """Raise an error if converted rows seem to have been held in another way."""

    def restore_cells(self, x: Tensor, like: Any = None) -> Tensor:
        """A number for each cell of the model's rows, with the axes of the user's data `like`."""
        return x

    def restore(self, x: Tensor, like: Any = None, *, filled: bool = False) -> Any:
        """The model's rows as the user holds them.

        Args:
            x: The rows.
            like: The user's data that they were computed from, row for row.
            filled: They differ from it only in its holes.
        """
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """JSON from which `rebuild` makes it again."""
        raise NotImplementedError

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> "Layout":
        raise NotImplementedError


def describe_layout(layout: Layout | None) -> dict[str, Any] | None:
    return None if layout is None else {"kind": type(layout).__name__, **layout.describe()}


def as_layout(given: Any) -> Layout | None:
    """A layout, from itself or from its description."""
    if given is None or isinstance(given, Layout):
        return given
    if not isinstance(given, dict) or given.get("kind") not in Layout.kinds:
        raise TypeError("layout must be another model's schema.layout: VAE.from_data finds one by itself")
    try:
        return Layout.kinds[given["kind"]].rebuild({key: value for key, value in given.items() if key != "kind"})
    except Exception as error:  # the libraries that read a dtype raise many kinds
        raise ValueError(f"its layout is damaged ({type(error).__name__}: {error})") from error
