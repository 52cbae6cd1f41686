"""What a model expects of its rows, and the errors for rows that differ."""

import math
import reprlib
from collections.abc import Hashable, Iterable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from ..distributions import bounds
from ..limits import integer, sizes
from ..runtime import cpu_by_default
from .annotated import is_annotated
from .columns import Column
from .containers import as_array, take
from .frames import from_objects
from .genes import Genes
from .images import Images
from .labels import Name, class_names, positions
from .layout import Layout, as_layout
from .table import Table

RAW_COUNTS = (
    'pass the raw values, not normalised or logged ones. An AnnData often has them in adata.layers["counts"], which '
    "can be put into adata.X, or in adata.raw.to_adata(). For real values use decoder='gaussian'"
)


def move(tensor: Tensor, device: torch.device) -> Tensor:
    tensor = tensor.float() if device.type == "mps" and tensor.dtype != torch.uint8 else tensor  # it has no float64
    return tensor.to(device, non_blocking=device.type == "cuda")


class Batch(NamedTuple):
    """Rows `x` of the model's shape and, for a conditional model, their labels or contexts `y`."""

    x: Tensor
    y: Tensor | None = None

    def to(self, device: torch.device) -> "Batch":
        return Batch(move(self.x, device), None if self.y is None else move(self.y, device))

    def tensors(self) -> tuple[Tensor, ...]:
        """`x`, and `y` if there is one, each contiguous."""
        return tuple(tensor.contiguous() for tensor in self if tensor is not None)

    def pick(self, index: Any) -> "Batch":
        return Batch(self.x[index], None if self.y is None else self.y[index])

    @staticmethod
    def join(batches: "list[Batch]") -> "Batch":
        ys = [batch.y for batch in batches if batch.y is not None]
        return Batch(torch.cat([batch.x for batch in batches]), torch.cat(ys) if ys else None)


@dataclass(frozen=True, repr=False)
class Schema:
    """What a model takes its data to mean, as `vae.schema`.

    Attributes:
        shape: The shape of one row.
        classes: The number of labels that `y` can be, or 0.
        context: The width of a real vector `y`, or 0.
        missing: Whether NaN cells are left out of the likelihood.
        layout: How the user holds rows, if `from_data` found that to differ from the model's tensors.
        columns: The column names of the frame that the model was fitted on, if it was one.
        context_columns: The same for `y`.
        class_names: The labels' names, if they have any. Inside the model a label is its position here.
        unseen_labels: The positions of the labels that no training row had.
        empty_cells: The positions in a flattened row that had a value in no training row.
    """

    shape: tuple[int, ...]
    classes: int = 0
    context: int = 0
    missing: bool = False
    layout: Layout | None = None
    columns: list[Hashable] | None = None
    context_columns: list[Hashable] | None = None
    class_names: tuple[Name, ...] = ()
    unseen_labels: tuple[int, ...] = ()
    empty_cells: tuple[int, ...] = ()
    support: Any = field(default=constraints.real, compare=False)  # set from the model whenever rows are opened

    @classmethod
    def checked(cls, shape: Any, classes: Any, context: Any, missing: Any, layout: Any, *, new: bool) -> "Schema":
        """The schema for the arguments of `VAE`. A saved model opens with shapes that a `new` one may not have."""
        shape = sizes("shape", shape) or (1,)
        if new and len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) >= 8:
            raise ValueError(
                f"shape={shape} looks channels-last: use shape={(shape[2], *shape[:2])} with the data's axes in that "
                "order, or flatten rows that are not images"
            )
        names = class_names(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else ()
        classes = integer("classes", len(names) or classes, 0)
        if classes and context:
            raise ValueError("give classes or context, not both: put one-hot labels into the context")
        layout = as_layout(layout)
        columns = None if layout is None else layout.names
        if columns and shape != (len(columns),):
            raise ValueError(f"shape is {shape}, but the data has {len(columns)} columns to model")
        if isinstance(layout, Images) and math.prod(layout.shape) != math.prod(shape):
            raise ValueError(f"shape is {shape}, but the images have the shape {layout.shape}")
        return cls(shape, classes, integer("context", context, 0), bool(missing), layout, columns, class_names=names)

    def __repr__(self) -> str:
        hidden = ("support", "layout", "columns") if self.layout else ("support",)
        shown = [f"{key}={reprlib.repr(value)}" for key, value in vars(self).items() if value and key not in hidden]
        return f"Schema({', '.join(shown)})" + (f"\n{self.layout}" if self.layout else "")

    @property
    def categories(self) -> tuple[int, ...]:
        """For each column of a table: its number of levels, or 0 if it is no category. It is empty for other data."""
        return tuple(len(column.levels) for column in self.layout.modelled) if isinstance(self.layout, Table) else ()

    def column(self, position: int) -> Column | None:
        """The column of a table at this position of the model's rows, or None for other data."""
        return self.layout.modelled[position] if isinstance(self.layout, Table) else None

    def x_array(self, x: Any) -> Any:
        """A user's rows, in any container, as an array. `convert` makes what is taken from that fit the model."""
        layout = self._layout_for(x)
        return as_array(x, self.columns) if layout is None else layout.read(x)

    def convert(self, x: Tensor) -> Tensor:
        return x if self.layout is None else self.layout.convert(x)

    @cpu_by_default
    def to_tensor(self, x: Any) -> Tensor:
        """A user's rows as `model` and `guide` take them."""
        return self.rows(self.convert(take(self.x_array(x))))

    def restore(self, x: Tensor, like: Any = None, *, filled: bool = False) -> Any:
        """The inverse of `to_tensor`, with the arguments of `Layout.restore`. `like` may be a pair."""
        like = like[0] if isinstance(like, tuple) else like
        layout = self._layout_for(like)
        return x if layout is None else layout.restore(x, like, filled=filled)

    def restore_cells(self, x: Tensor, like: Any) -> Tensor:
        """As `restore`, for a score of each cell."""
        like = like[0] if isinstance(like, tuple) else like
        layout = self._layout_for(like)
        return x if layout is None else layout.restore_cells(x, like)

    def _layout_for(self, data: Any) -> Layout | None:
        """A model that `from_data` did not build matches an AnnData's genes all the same."""
        named = self.layout is None and self.columns and is_annotated(data)
        return Genes(tuple(self.columns or ())) if named else self.layout

    def partial_rows(self, given: Mapping[Hashable, Any], count: int) -> Tensor:
        """One row, or `count` of them, with the `given` value or values in some columns and NaN in the others."""
        names = [str(name) for name in self.columns or range(math.prod(self.shape))]
        found = {}
        for name, value in given.items():
            if str(name) not in names:
                raise ValueError(f"given has {name!r}, but the model's columns are {reprlib.repr(names)}")
            value = value.tolist() if isinstance(value, Tensor) else value
            position, several = names.index(str(name)), isinstance(value, Sized) and not isinstance(value, str)
            cells = from_objects(np.asarray(value, object).reshape(-1) if several else [value])
            column = self.column(position) or Column(name, "real")
            found[position] = values = column.encode(cells)
            if len(values) not in (1, count):
                raise column.error(f"is given {len(values)} values, but needs one, or one for each of {count} rows")
            if (odd := ~np.isfinite(values) | (values == (len(column.levels) or math.inf))).any():
                raise column.error(f"cannot be given {cells.values[odd][:1].tolist()[0]!r}. {column.summary()}")
            if column.kind == "integer" and (values % 1).any():
                raise column.error("holds integers, so it cannot be given a fraction")
        x = np.full((max(map(len, found.values())), len(names)), np.nan)
        for position, values in found.items():
            x[:, position] = values
        return torch.from_numpy(x).reshape(-1, *self.shape)

    @property
    def y_width(self) -> int:
        """The width of `y` as the parts get it, which for labels is one-hot. It is 0 without a `y`."""
        return self.classes or self.context

    def name(self, cell: int) -> str:
        """What to call this position of a flattened row."""
        return f"column {self.columns[cell]!r}" if self.columns else f"cell {cell}"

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
            cure = (
                "they look channels-last, so build the model with VAE.from_data, or pass x.permute(0, 3, 1, 2), "
                "x.transpose(0, 3, 1, 2) in NumPy, or a dataset with transform=ToTensor()"
            )
        elif self.layout is not None and not self.columns:
            cure = "resize them to one size, as by torchvision's transform=Compose([Resize(64), CenterCrop(64)])"
        elif row == self.shape[1:]:
            cure = f"shape is that of one row, without the number of rows, so build the VAE with shape={row}"
        raise ValueError(f"the rows have shape {row}, but the model's shape is {self.shape}: {cure}")

    def conditions(self, y: Tensor | None, count: int) -> Tensor:
        """`y` as one label, or one context vector, for each of `count` rows."""
        wanted = f"a label from 0 to {self.classes - 1}" if self.classes else f"{self.context} real numbers"
        if y is None:
            raise ValueError(
                f"the model is conditional, and y is missing: give {wanted} for each row, as y or in a pair (x, y)"
            )
        row = () if self.classes else (self.context,)
        width = math.prod(row)
        if y.numel() != count * width or (y.ndim > 1 and y.shape[0] != count):
            raise ValueError(f"y has shape {tuple(y.shape)} for {count} rows, but must be {wanted} for each")
        return y.reshape(count, *row)

    def y_array(self, y: Any) -> Any:
        """A user's `y`, in any container, as an array of contexts or of the labels' positions."""
        if self.class_names:
            return positions(y, self.class_names)
        try:
            return as_array(y, self.context_columns)
        except TypeError as error:
            if not self.classes:
                raise
            raise TypeError(
                "y holds labels that are not numbers: build the VAE with their names, classes=[...]"
            ) from error

    def label(self, position: int) -> Name:
        """The label at this position, as a user gives it."""
        return self.class_names[position] if self.class_names else position

    def read_y(self, y: Any, count: int | None, *, check: bool = True) -> Tensor:
        """As `conditions`, from any container but with positions in a tensor. One `y` serves for all `count` rows."""
        if y is not None:
            y = y if isinstance(y, Tensor) else take(self.y_array(y))
            count = y.numel() // (self.context or 1) if count is None else count
            if y.numel() == (self.context or 1):
                y = y.reshape(1, -1).expand(count, -1)
        y = self.conditions(y, count or 0)
        if check:
            self.check_conditions(y)
        return y

    def one_hot(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        """Labels as one-hot vectors, and contexts as they are."""
        return (y[..., None] == torch.arange(self.classes, device=y.device)).to(dtype) if self.classes else y

    def is_blend(self, y: Any) -> bool:
        """Whether `y` holds a weight for each class, as between two labels, in place of a label for each row."""
        return isinstance(y, Tensor) and y.is_floating_point() and self.classes > 1 and y.shape[1:] == (self.classes,)

    def typical_y(self, count: int, contexts: Tensor | None = None) -> Tensor | None:
        """A `y` for each of `count` draws: the labels that training saw, or some `contexts`, in turn."""
        if self.classes:
            contexts = torch.tensor(sorted(set(range(self.classes)) - set(self.unseen_labels)))
        elif self.context and contexts is None:
            contexts = torch.zeros(1, self.context)
        return None if contexts is None else contexts[torch.arange(count) % len(contexts)]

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
        if self.layout is not None and not x.is_meta:
            self.layout.check(x)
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
        place = f"row {start + row}" + (f", {self.name(cell)}," if self.columns else "")
        if math.isnan(value):
            raise ValueError(f"{place} holds NaN: drop or fill it, or build the VAE with missing=True")
        if abs(value) > largest:
            raise ValueError(f"{place} holds {value:g}, which is infinite in float32: drop or replace it")
        raise ValueError(f"{place} holds {value:.10g}, but the decoder takes only {self._advice(x)}")

    def _advice(self, x: Tensor) -> str:
        low, high = bounds(self.support)
        if (low, high) == (0, 255) and self.layout is not None:
            return "8-bit pixels: resize or filter images before they become tensors, or use decoder='gaussian'"
        if (low, high) == (0, math.inf) and self.support.is_discrete:
            return f"counts, which are integers from 0 up: {RAW_COUNTS}"
        if (low, high) != (0, 1):
            kind = "integers" if self.support.is_discrete else "values"
            levels = "set its levels, " if self.support.is_discrete else ""
            return f"{kind} from {low:g} to {high:g}: {levels}pass the raw values, or use decoder='gaussian'"
        x = x[~x.isnan()]
        cures = []
        if self.columns is None and x.min() >= 0 and 127 < x.max() <= 255 and (x % 1 == 0).all():
            cures = ["divide 0-255 pixels by 255"]
        if self.support.is_discrete and (cures or (x.min() >= 0 and x.max() <= 1)):
            cures += ["threshold with x > 0.5, or use decoder='continuous_bernoulli' for grey pixels"]
        cure = ", then ".join(cures) or "use decoder='gaussian' for real values, or 'counts' for counts"
        return f"{'0 and 1' if self.support.is_discrete else 'values from 0 to 1'}: {cure}"
