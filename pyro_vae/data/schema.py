"""What a model expects of its rows, and the errors for rows that differ."""

import math
import reprlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from ..distributions import all_within, bounds
from ..limits import integer, sizes
from ..runtime import cpu_by_default
from .batch import Batch
from .containers import Named, as_array, in_order_of, take
from .domain import Domain, as_layout, unwrapped
from .items import as_given, as_pair
from .labels import UNKNOWN, Name, class_names, positions
from .ragged import resized


class _NoLayout(Domain):
    """Stands in where rows are held just as the model takes them."""

    array_like = True

    def restore(self, x: Tensor, like: Any) -> Tensor:
        return x


@dataclass(frozen=True, repr=False)
class Schema:
    """What a model takes its data to mean, as `vae.schema`.

    Attributes:
        shape: The shape of one row or, where rows may differ in length, of a usual one.
        classes: The number of labels that `y` can be, or 0.
        context: The width of a real vector `y`, or 0. With classes too, `y` is the label and then that vector.
        missing: Whether NaN cells are left out of the likelihood.
        layout: What a [`Domain`][pyro_vae.Domain] found about how the user holds rows, or None for plain arrays.
        columns: The column names of the frame that the model was fitted on, if it was one.
        context_columns: The same for `y`.
        class_names: The labels' names, if they have any. Inside the model a label is its position here.
        unseen_labels: The positions of the labels that no training row had.
        label_shares: The probability of each label, for a row that has none. It is empty before any training.
        empty_cells: The positions in a flattened row that had a value in no training row.
    """

    shape: tuple[int, ...]
    classes: int = 0
    context: int = 0
    missing: bool = False
    layout: Domain | None = None
    columns: list[Hashable] | None = None
    context_columns: list[Hashable] | None = None
    class_names: tuple[Name, ...] = ()
    unseen_labels: tuple[int, ...] = ()
    empty_cells: tuple[int, ...] = ()
    label_shares: tuple[float, ...] = ()
    support: Any = field(default=constraints.real, compare=False)  # set from the model whenever rows are opened

    @classmethod
    def checked(cls, shape: Any, classes: Any, context: Any, missing: Any, layout: Any) -> Schema:
        """The schema for the arguments of `VAE`."""
        shape = sizes("shape", shape) or (1,)
        names = class_names(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else ()
        classes = integer("classes", len(names) or classes, 0)
        layout = as_layout(layout)
        columns = None if layout is None else layout.names
        if layout is not None:
            layout.check_shape(shape)
        return cls(shape, classes, integer("context", context, 0), bool(missing), layout, columns, class_names=names)

    def __repr__(self) -> str:
        hidden = ("support", "label_shares", *(("layout", "columns") if self.layout else ()))
        shown = [f"{key}={reprlib.repr(value)}" for key, value in vars(self).items() if value and key not in hidden]
        return f"Schema({', '.join(shown)})" + (f"\n{self.layout}" if self.layout else "")

    @property
    def domain(self) -> Domain:
        """The layout or, if there is none, one that changes nothing."""
        return _NoLayout() if self.layout is None else self.layout

    @property
    def split(self) -> Callable[[Any], tuple[Any, Any]]:
        """The function that finds the `x` and `y` of a dataset's item."""
        return as_pair if self.domain.array_like else as_given

    @property
    def ragged(self) -> bool:
        """Whether rows may differ in their first axis."""
        return self.domain.ragged

    def usual(self, batch: Batch) -> Batch:
        """The batch in the model's own shape, for what needs only a sample of the data."""
        return Batch(resized(batch.x, self.shape[0]), batch.y)

    @property
    def has_pictures(self) -> bool:
        return not self.ragged and self.domain.pictures(torch.zeros(1, *self.shape)) is not None

    def x_array(self, x: Any) -> Any:
        """A user's rows, in any container, as an array. The domain's `convert` makes rows from that fit the model."""
        return as_array(x, self.columns) if self.layout is None else as_array(self.layout.read(x))

    @cpu_by_default
    def to_tensor(self, x: Any) -> Tensor:
        """A user's rows as `model`, `guide` and `loss` take them."""
        return self.rows(self.domain.convert(take(self.x_array(x))))

    def restore(self, x: Any, like: Any = None, how: Callable[[Any, Any], Any] | None = None) -> Any:
        """The inverse of `to_tensor`, by the domain's `restore` or another such method. `like` may be a pair."""
        like = None if isinstance(like, Batch) else like[0] if isinstance(like, tuple) else like
        if self.layout is None and self.columns and isinstance(named := unwrapped(like), Named) and named.spare:
            return in_order_of(like, x, self.columns)
        x = list(x) if self.ragged else x
        return (how or self.domain.restore)(x, like)

    def partial_rows(self, given: Mapping[Hashable, Any], count: int) -> tuple[Tensor, Tensor]:
        """One row, or `count` of them, with the `given` values and NaN elsewhere, and which cells are given."""
        names = [str(name) for name in self.columns or range(math.prod(self.shape))]
        found = {}
        for name, value in given.items():
            if str(name) not in names:
                raise ValueError(f"given has {name!r}, but the model's columns are {reprlib.repr(names)}")
            value = value.tolist() if isinstance(value, Tensor) else value
            position, several = names.index(str(name)), isinstance(value, Sized) and not isinstance(value, str)
            cells = value if isinstance(value, np.ndarray) else np.asarray(value, object)  # its dates stay dates
            asked = list(cells.reshape(-1)) if several else [value]
            found[position] = values = self.domain.read_given(position, asked)
            if len(values) not in (1, count):
                raise ValueError(
                    f"{self.name(position)} is given {len(values)} values, but needs one, or {count}: one for each row"
                )
            if np.isinf(values).any():
                raise ValueError(f"{self.name(position)} cannot be given {asked[np.isinf(values).argmax()]!r}")
        x = np.full((max(map(len, found.values())), len(names)), np.nan)
        for position, values in found.items():
            x[:, position] = values
        cells = np.isin(np.arange(len(names)), list(found))
        return torch.from_numpy(x).reshape(-1, *self.shape), torch.from_numpy(cells).reshape(self.shape)

    @property
    def y_width(self) -> int:
        """The width of `y` as the parts get it, which for labels is one-hot. It is 0 without a `y`."""
        return self.classes + self.context

    def seen_by(self, kind: str) -> slice:
        """What a conditioned part gets of that. If there are both, the prior gets the label and others the context."""
        if not (self.classes and self.context):
            return slice(0, self.y_width)
        return slice(0, self.classes) if kind == "prior" else slice(self.classes, self.y_width)

    def labels(self, y: Tensor) -> Tensor:
        """The positions of the labels in the `y` of a model with classes."""
        return y[..., 0] if self.context else y

    def with_labels(self, y: Tensor, labels: Tensor | int) -> Tensor:
        """`y` with other labels."""
        labels = labels.to(y) if isinstance(labels, Tensor) else y.new_full((len(y),), labels)
        return torch.cat([labels[:, None], y[:, 1:]], 1) if self.context else labels

    def fill_labels(self, y: Tensor, labels: Tensor | int) -> Tensor:
        """`y` with these labels where its own are unknown."""
        own = self.labels(y)
        return self.with_labels(y, torch.where(own == UNKNOWN, labels, own))

    def unlabelled(self, y: Tensor | None) -> Tensor | None:
        """Which rows have an unknown label, or None if none has."""
        if y is None or not self.classes or self.is_blend(y) or not (found := self.labels(y) == UNKNOWN).any():
            return None
        return found

    def shares(self) -> Tensor:
        """`label_shares` or, if the model has none, the same for each label that it has seen."""
        shares = torch.tensor(self.label_shares or [1.0] * self.classes)
        shares[list(self.unseen_labels)] = 0
        return shares / shares.sum()

    def name(self, cell: int) -> str:
        """What to call this position of a flattened row."""
        return f"column {self.columns[cell]!r}" if self.columns else f"cell {cell}"

    def fits(self, row: tuple[int, ...]) -> bool:
        """Whether a row of this shape can be reshaped to the model's with no cell out of place."""
        if self.ragged:
            return len(row) == len(self.shape) and row[1:] == self.shape[1:]
        found, expected = ([size for size in shape if size != 1] for shape in (row, self.shape))
        flat = len(found) <= 1 or (len(expected) == 1 and len(found) == 2)
        return found == expected or (flat and math.prod(row) == math.prod(self.shape))

    def is_one_row(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape is a single row that lacks the leading axis."""
        return not self.fits(shape[1:]) and len(shape) <= len(self.shape) and self.fits(shape)

    def rows(self, x: Tensor) -> Tensor:
        """`x` with each row in the model's shape."""
        row = tuple(x.shape[1:])
        if row == self.shape or (self.ragged and self.fits(row)):
            return x
        if self.fits(row):
            return x.reshape(x.shape[0], *self.shape)
        cure = f"build the VAE with shape={row or (1,)}, or reshape the data"
        if len(row) == 3 and (row[2], *row[:2]) == self.shape:
            cure = (
                "they look channels-last, so build the model with VAE.from_data, or pass x.permute(0, 3, 1, 2), "
                "x.transpose(0, 3, 1, 2) in NumPy, or a dataset with transform=ToTensor()"
            )
        elif self.layout is not None:
            cure = "give them the size of those that VAE.from_data was given"
        elif row == self.shape[1:]:
            cure = f"shape is that of one row, without the number of rows, so build the VAE with shape={row}"
        raise ValueError(f"the rows have shape {row}, but the model's shape is {self.shape}: {cure}")

    @property
    def y_size(self) -> int:
        """How many numbers a row's `y` has."""
        return bool(self.classes) + self.context

    def conditions(self, y: Tensor | None, count: int) -> Tensor:
        """`y` as a label, a context or both, for each of `count` rows. A label that is not given is unknown."""
        label, numbers = f"a label from 0 to {self.classes - 1}", f"{self.context} real numbers"
        wanted = " and then ".join([label] * bool(self.classes) + [numbers] * bool(self.context))
        if y is None and self.context:
            raise ValueError(
                f"the model is conditional, and y is missing: give {wanted} for each row, as y or in a pair (x, y)"
            )
        if y is None:
            return torch.full((count,), float(UNKNOWN))
        if y.numel() != count * self.y_size or (y.ndim > 1 and y.shape[0] != count):
            raise ValueError(f"y has shape {tuple(y.shape)} for {count} rows, but must be {wanted} for each")
        y = y.reshape(count, *[self.y_size] * bool(self.context))
        is_float = self.classes and y.is_floating_point()
        return self.with_labels(y, self.labels(y).nan_to_num(UNKNOWN, math.inf, -math.inf)) if is_float else y

    def y_array(self, y: Any) -> Any:
        """A user's `y`, in any container, as an array of contexts or of the labels' positions."""
        y = self.domain.read_y(y)
        if self.context:
            return as_array(y, self.context_columns)
        return y if isinstance(y, Tensor) and not self.class_names else positions(y, self.class_names)

    def label(self, position: int) -> Name:
        """The label at this position, as a user gives it."""
        return self.class_names[position] if self.class_names else position

    def read_y(self, y: Any, count: int | None, *, check: bool = True) -> Tensor:
        """As `conditions`, from any container but with positions in a tensor. One `y` serves for all `count` rows."""
        if y is None:
            self.conditions(None, 1)
            raise ValueError(f"the model is conditional, and y is missing: give a label from 0 to {self.classes - 1}")
        y = y if isinstance(y, Tensor) else take(self.y_array(y))
        count = y.numel() // self.y_size if count is None else count
        y = self.conditions(y.reshape(1, -1).expand(count, -1) if y.numel() == self.y_size else y, count)
        if check:
            self.check_conditions(y)
        return y

    def one_hot(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        """Labels as one-hot vectors, and contexts as they are."""
        if not self.classes:
            return y
        flags = (self.labels(y)[..., None] == torch.arange(self.classes, device=y.device)).to(dtype)
        return torch.cat([flags.to(y), y[..., 1:]], -1) if self.context else flags

    def is_blend(self, y: Any) -> bool:
        """Whether `y` holds a weight for each class, as between two labels, in place of a label for each row."""
        return isinstance(y, Tensor) and y.is_floating_point() and self.classes > 1 and y.shape[1:] == (self.y_width,)

    def typical_y(self, count: int, contexts: Tensor | None = None) -> Tensor | None:
        """A `y` for each of `count` draws: the labels that training saw, and some `contexts`, in turn."""
        turns, y = torch.arange(count), None
        if self.context:
            contexts = torch.zeros(1, self.context) if contexts is None else contexts[:, -self.context :]
            y = contexts[turns % len(contexts)]
        if not self.classes:
            return y
        labels = torch.tensor(sorted(set(range(self.classes)) - set(self.unseen_labels)))
        labels = labels[turns % len(labels)]
        return labels if y is None else torch.cat([labels[:, None].to(y), y], 1)

    def check_conditions(self, y: Tensor, *, unknown: bool = False) -> None:
        """Raise an error for a `y` that is no valid one. With `unknown`, a label may be that."""
        if self.classes:
            labels = self.labels(y)
            if not unknown and self.unlabelled(y) is not None:
                raise ValueError(
                    f"y holds {UNKNOWN} or a hole, which stands for an unknown label, but here each row needs one. "
                    "Only fit and the verbs that read rows can infer it"
                )
            if not (valid := (labels >= UNKNOWN) & (labels < self.classes) & (labels % 1 == 0)).all():
                raise ValueError(
                    f"y holds {labels[~valid][0].item():g}, but with classes={self.classes} it must be an integer "
                    f"from 0 to {self.classes - 1}"
                )
        if self.context and not y.isfinite().all():
            raise ValueError(f"y holds {y[~y.isfinite()][0].item():g}, but a context must be finite, and given whole")

    def check(self, batch: Batch, start: int = 0) -> None:
        """Raise an error for a value that the model cannot score. `start` numbers the batch's first row."""
        x = batch.x
        if batch.y is not None:
            self.check_conditions(batch.y, unknown=True)
        if not x.is_meta:
            self.domain.check(x)
        largest = torch.finfo(torch.float32).max
        if x.is_meta or (x.abs().max() <= largest and all_within(self.support, x)):  # NaN fails both
            return
        valid = (x.abs() <= largest) & self.support.check(x)
        if self.missing or self.ragged:
            valid |= x.isnan()
        if valid.all():
            return
        row, cell = divmod(int((~valid).flatten().byte().argmax()), x[0].numel())
        value = x[row].flatten()[cell].item()
        place = f"row {start + row}" + (f", {self.name(cell)}," if self.columns else "")
        if math.isnan(value):
            raise ValueError(f"{place} holds NaN: drop or fill it, or build the VAE with missing=True")
        if abs(value) > largest:
            raise ValueError(f"{place} holds {value:g}, which is infinite in float32: drop or replace it")
        raise ValueError(f"{place} holds {value:.10g}, but the decoder takes only {self._advice(x)}")

    def _advice(self, x: Tensor) -> str:
        low, high = bounds(self.support)
        if advice := self.domain.advice(self.support):
            return advice
        if (low, high) == (0, math.inf) and self.support.is_discrete:
            return "counts, which are integers from 0 up: pass the raw values, or use decoder='gaussian'"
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
