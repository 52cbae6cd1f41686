"""What a model expects of its rows, and the errors for rows that differ."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints


class Batch(NamedTuple):
    """Rows `x` of the model's shape and, for a conditional model, their labels or contexts `y`."""

    x: Tensor
    y: Tensor | None = None

    def to(self, device: torch.device) -> "Batch":
        def move(tensor: Tensor) -> Tensor:
            tensor = tensor.float() if device.type == "mps" else tensor  # it has no float64
            return tensor.to(device, non_blocking=device.type == "cuda")

        return Batch(move(self.x), None if self.y is None else move(self.y))

    def tensors(self) -> tuple[Tensor, ...]:
        """`x`, and `y` if there is one, each contiguous."""
        return tuple(tensor.contiguous() for tensor in self if tensor is not None)

    def pick(self, index: Any) -> "Batch":
        return Batch(self.x[index], None if self.y is None else self.y[index])

    @staticmethod
    def join(batches: "list[Batch]") -> "Batch":
        ys = [batch.y for batch in batches if batch.y is not None]
        return Batch(torch.cat([batch.x for batch in batches]), torch.cat(ys) if ys else None)


@dataclass(frozen=True)
class Schema:
    """The shape, conditioning, column names and values that a model takes."""

    shape: tuple[int, ...]
    classes: int = 0
    context: int = 0
    missing: bool = False
    columns: dict[str, list[str]] = field(default_factory=dict)  #: the names in "x" and in "y", if known
    support: Any = constraints.real

    @property
    def conditional(self) -> bool:
        return bool(self.classes or self.context)

    def fits(self, row: tuple[int, ...]) -> bool:
        """Whether a row of this shape can be reshaped to the model's with no cell out of place."""
        found, expected = ([size for size in shape if size != 1] for shape in (row, self.shape))
        flat = len(found) <= 1 or (len(expected) == 1 and len(found) == 2)
        return found == expected or (flat and math.prod(row) == math.prod(self.shape))

    def is_one_row(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape is a single row that lacks the leading axis."""
        return not self.fits(shape[1:]) and len(shape) <= len(self.shape) and self.fits(shape)

    def rows(self, x: Tensor) -> Tensor:
        """`x` with each row in the model's shape."""
        row = tuple(x.shape[1:])
        if row == self.shape:
            return x
        if self.fits(row):
            return x.reshape(x.shape[0], *self.shape)
        cure = f"build the VAE with shape={row or (1,)}, or reshape the data"
        if len(row) == 3 and (row[2], *row[:2]) == self.shape:
            cure = "they look channels-last, so pass x.permute(0, 3, 1, 2), or x.transpose(0, 3, 1, 2) in NumPy"
        raise ValueError(f"the rows have shape {row}, but the model's shape is {self.shape}: {cure}")

    def conditions(self, y: Tensor | None, count: int) -> Tensor:
        """`y` as one label, or one context vector, for each of `count` rows."""
        wanted = f"a label from 0 to {self.classes - 1}" if self.classes else f"{self.context} real numbers"
        if y is None:
            raise ValueError(f"the model is conditional, and y is missing: give {wanted} for each row as y")
        row = () if self.classes else (self.context,)
        width = math.prod(row)
        if y.numel() != count * width or (y.ndim > 1 and y.shape[0] != count):
            raise ValueError(f"y has shape {tuple(y.shape)} for {count} rows, but must be {wanted} for each")
        return y.reshape(count, *row)

    def check_conditions(self, y: Tensor) -> None:
        if self.classes:
            valid = (y >= 0) & (y < self.classes) & (y % 1 == 0)
            wanted = f"with classes={self.classes} it must be an integer from 0 to {self.classes - 1}"
        else:
            valid, wanted = y.isfinite(), "a context must be finite"
        if not valid.all():
            raise ValueError(f"y holds {y[~valid][0].item():g}, but {wanted}")

    def check(self, batch: Batch, start: int = 0) -> None:
        """Raise an error for a value that the model cannot score. `start` numbers the batch's first row."""
        x = batch.x
        if batch.y is not None:
            self.check_conditions(batch.y)
        largest = torch.finfo(torch.float32).max
        if x.is_meta or (x.abs().max() <= largest and self.support.check(x).all()):  # NaN fails both
            return
        valid = (x.abs() <= largest) & self.support.check(x)
        if self.missing:
            valid |= x.isnan()
        if valid.all():
            return
        row, cell = divmod(int((~valid).flatten().byte().argmax()), math.prod(self.shape))
        value = x[row].flatten()[cell].item()
        place = f"row {start + row}" + (f", column {self.columns['x'][cell]!r}," if "x" in self.columns else "")
        if math.isnan(value):
            raise ValueError(f"{place} holds NaN: drop or fill it, or build the VAE with missing=True")
        if abs(value) > largest:
            raise ValueError(f"{place} holds {value:g}, which is infinite in float32: drop or replace it")
        raise ValueError(f"{place} holds {value:.10g}, but the decoder takes only {self._advice(x[~valid])}")

    def _advice(self, invalid: Tensor) -> str:
        low, high = bounds(self.support)
        if (low, high) == (0, 1):
            scale = "divide 0-255 pixels by 255, then " if (invalid > 1).any() else ""
            if self.support.is_discrete:
                return (
                    f"0 and 1: {scale}threshold with x > 0.5, or use decoder='continuous_bernoulli' for grey "
                    "pixels and decoder='gaussian' for real values"
                )
            return "values from 0 to 1: divide 0-255 pixels by 255, or use decoder='gaussian'"
        kind = "integers" if self.support.is_discrete else "values"
        levels = "set its levels, " if self.support.is_discrete and high < math.inf else ""
        return f"{kind} from {low:g} to {high:g}: {levels}pass the raw values, or use decoder='gaussian'"


def bounds(support: Any) -> tuple[float, float]:
    """The least and the greatest value that any cell may take."""
    if support is constraints.boolean:
        return 0, 1
    low, high = getattr(support, "lower_bound", -math.inf), getattr(support, "upper_bound", math.inf)
    return float(torch.as_tensor(low).min()), float(torch.as_tensor(high).max())
