"""Rows that can be read in order or shuffled, and those that lie in arrays."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..progress import Bar
from .batch import Batch
from .containers import as_array, as_numpy, column_names, take
from .ragged import Ragged
from .schema import Schema

BLOCK = 2**22  #: how many cells are read at once where the caller has no batch size of its own


class Selection(NamedTuple):
    """A batch that is yet to be read, as `read(positions)`. A CUDA graph or a compiled step can then do that too."""

    read: Callable[[Tensor], Batch]
    positions: Tensor


class Rows:
    """The rows of a data set, as batches that fit `schema`."""

    index: Tensor | None = None  #: which of the source's rows these are; None for a stream not yet counted
    batch_size: int | None = None  #: a loader's own
    repeatable = False  #: whether every reading is sure to give the same values

    def __init__(self, schema: Schema):
        self.schema = schema
        self.block = max(1, BLOCK // (math.prod(schema.shape) + schema.y_width))

    def __len__(self) -> int:
        assert self.index is not None
        return len(self.index)

    def read(self, size: int) -> Iterator[Batch]:
        """Unchecked batches of at most `size` rows, in order."""
        raise NotImplementedError

    def epoch(self, size: int, seed: int, share: slice) -> Iterator[Batch | Selection | None]:
        """The `share` of each training batch that is this process's, or None where that is empty."""
        raise NotImplementedError

    def steps(self, size: int) -> int:
        """The number of batches in an epoch."""
        return math.ceil(len(self) / size)

    def ordering(self) -> str:
        """What decides the training batches, other than the rows and the batch size."""
        return "shuffled"

    def hold(self, device: torch.device) -> None:
        """Keep the rows on the device, if they are arrays that fit."""

    def skip(self, epochs: int) -> None:
        """Bring a sampler with a random state of its own to where it stands after `epochs`."""

    def batches(self, size: int) -> Iterator[Batch]:
        """Checked batches of at most `size` rows, in order, with a bar if they take long."""
        count = 0
        with Bar(None if self.index is None else len(self), delay=2, leave=False, unit="row") as bar:
            for batch in self.read(size):
                self.schema.check(batch, count)
                yield batch
                count += len(batch.x)
                bar.update(len(batch.x))
        if not count:
            raise ValueError("the data has no rows")
        if self.index is None:
            self.index = torch.arange(count)

    @property
    def chunk(self) -> int:
        """A number of rows that is small enough to stay in the cache."""
        return max(1, self.block // 16)

    def check(self) -> Self:
        """Read every row once, to find a bad one before any work is done."""
        for _ in self.batches(self.chunk):
            pass
        return self

    def subset(self, positions: Tensor) -> Self:
        assert self.index is not None
        rows = copy.copy(self)
        rows.index = self.index[positions.sort().values]
        return rows

    def sample(self, count: int) -> Batch:
        """Up to `count` rows taken at random."""
        return Batch.join(list(self.subset(torch.randperm(len(self))[:count]).read(self.block)))

    def head(self, count: int) -> Batch:
        """The first `count` rows, checked."""
        return next(self.batches(count))

    def spread(self, most: int) -> Tensor:
        """The positions of up to `most` rows, the same at every call."""
        if self.index is None:
            self.check()
        return torch.randperm(len(self), generator=torch.Generator().manual_seed(0))[:most].sort().values

    def labels(self) -> np.ndarray | None:
        """Each row's `y` as the user holds it, if that is one label or number: for colouring plots."""
        found = self._labels()
        labels = None if found is None else as_numpy(found)
        return labels.reshape(-1) if labels is not None and labels.size == len(self) else None

    def _labels(self) -> Any:
        return None

    def batch(self, x: Tensor, y: Tensor | None) -> Batch:
        x = self.schema.rows(x)
        return Batch(x, self.schema.conditions(y, len(x)) if self.schema.y_width else None)


class Indexed(Rows):
    """Rows that can be fetched in any order."""

    index: Tensor
    assumed: Tensor | None = None  #: labels for the source's rows, in place of their own
    recheck = False  #: whether a later reading may hold values that the first did not

    def fetch(self, batches: list[Tensor]) -> Iterator[Batch]:
        raise NotImplementedError

    def assume(self, labels: Tensor) -> None:
        """From now on the rows have these labels. A later call changes them in place, where a CUDA graph reads them."""
        if self.assumed is None:
            self.assumed = labels.new_zeros(int(self.index.max()) + 1, device=self.index.device)
        self.assumed[self.index] = labels.to(self.index.device)

    def _with_assumed(self, batch: Batch, index: Tensor) -> Batch:
        if self.assumed is None or batch.y is None:
            return batch
        return Batch(batch.x, self.schema.with_labels(batch.y, self.assumed[index]))

    def order(self, size: int, seed: int) -> list[Tensor]:
        permutation = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        return list(self.index[permutation.to(self.index.device)].split(size))

    def read(self, size: int) -> Iterator[Batch]:
        return self.fetch(list(self.index.split(size)) if len(self) else [])

    def epoch(self, size: int, seed: int, share: slice) -> Iterator[Batch | Selection | None]:
        shares = [index[share] for index in self.order(size, seed)]
        fetched = self.fetch([index for index in shares if len(index)])
        for index in shares:
            batch = next(fetched) if len(index) else None
            if batch is not None and self.recheck:
                self.schema.check(batch)
            yield batch


class Arrays(Indexed):
    """Rows of an array `x` and perhaps an array `y`. With `redraw`, `x` holds the probabilities of bits.

    Arrays that are `ready` come from a `Batch`, so they are as the model takes them, and not as the user holds them.
    """

    in_place = False  #: whether they lie where the model is, and only torch is needed to read them

    def __init__(self, schema: Schema, x: Any, y: Any = None, redraw: bool = False, *, ready: bool = False):
        self.given_y, y = y, y if schema.y_width else None
        names = (
            schema.columns or (None if schema.layout else column_names(x)),
            schema.context_columns or column_names(y),
        )
        super().__init__(replace(schema, columns=names[0], context_columns=names[1]))
        self.x, self.ready = as_array(x) if ready else schema.x_array(x), ready
        self.y = y if y is None or ready else schema.y_array(y)
        if y is None and schema.y_width and not ready:
            self.y = schema.domain.conditions(x)
        elif y is not None and not ready:
            _refuse_signs(self.y, schema)
        self.lacked_axis = not self.x.shape or schema.is_one_row(tuple(self.x.shape))
        if self.lacked_axis:
            self.x = self.x.reshape(1, *self.x.shape)
        count = self.x.shape[0]
        if self.y is not None and self.y.shape[:1] != (count,):
            self.y = schema.conditions(take(self.y), count)
        self.index, self.redraw, self.repeatable = torch.arange(count), redraw, not redraw

    def fetch(self, batches: list[Tensor]) -> Iterator[Batch]:
        return map(self._select, batches)

    def epoch(self, size: int, seed: int, share: slice) -> Iterator[Batch | Selection | None]:
        if not self.in_place:
            return super().epoch(size, seed, share)
        shares = (index[share] for index in self.order(size, seed))
        return (Selection(self._select, index) if len(index) else None for index in shares)

    def _select(self, index: Tensor) -> Batch:
        x = take(self.x, index)
        if self.redraw:
            x = torch.rand_like(x).lt_(x)
        y = None if self.y is None else take(self.y, index)
        return self._with_assumed(self.batch(x if self.ready else self.schema.domain.convert(x), y), index)

    def _labels(self) -> Any:
        y = as_numpy(self.given_y)
        return y[self.index.numpy()] if y.shape[:1] == self.x.shape[:1] else None

    def hold(self, device: torch.device) -> None:
        if device.type in ("cpu", "meta") or hasattr(self.x, "toarray"):
            arrays = [array for array in (self.x, self.y) if array is not None]
            is_plain = all(isinstance(a, Tensor) and a.is_cpu and a.layout == torch.strided for a in arrays)
            self.in_place = is_plain and device.type == "cpu" and self.schema.layout is None
            return
        room = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else 2**30
        stays_narrow = str(self.x.dtype).endswith("uint8")
        cell = 1 if stays_narrow else take(self.x, self.index[:1]).element_size()
        if len(self) * math.prod(self.schema.shape) * cell <= min(room, 2**33):
            y = None if self.y is None else take(self.y, self.index)
            pieces = (take(self.x, index) for index in self.index.split(self.block))
            x = torch.cat([piece.byte() for piece in pieces]) if stays_narrow else take(self.x, self.index)
            self.x, self.y = Batch(x, y).to(device)
            self.assumed = None if self.assumed is None else self.assumed[self.index].to(device)
            self.index, self.in_place = torch.arange(len(self), device=device), device.type == "cuda"


class RaggedRows(Arrays):
    """Rows of unequal length. A batch's size counts rows of the usual length, so one of long rows has fewer."""

    POOL = 32  #: training sorts the rows of so many batches by their length

    def __init__(self, schema: Schema, x: Any, y: Any = None, *, ready: bool = False):
        super().__init__(schema, x, y, ready=ready)
        if not isinstance(self.x, Ragged):
            self.x = Ragged.of(schema.rows(take(self.x)))

    def _groups(self, index: Tensor, size: int) -> list[Tensor]:
        return list(self.x.groups(index, size, 2 * size * self.schema.shape[0]))

    def read(self, size: int) -> Iterator[Batch]:
        return self.fetch(self._groups(self.index, size))

    def order(self, size: int, seed: int) -> list[Tensor]:
        pools = (pool[self.x.lengths[pool].argsort(stable=True)] for pool in super().order(size * self.POOL, seed))
        batches = [index for pool in pools for index in self._groups(pool, size)]
        return [batches[k] for k in torch.randperm(len(batches), generator=torch.Generator().manual_seed(seed))]

    def steps(self, size: int) -> int:
        return len(self.order(size, 0))

    def sample(self, count: int) -> Batch:
        chosen = self.subset(torch.randperm(len(self))[:count])
        return Batch.join([self.schema.usual(batch) for batch in chosen.read(self.block)])

    def head(self, count: int) -> Batch:
        return Batch.join(list(self.subset(torch.arange(min(count, len(self)))).batches(count)))

    def hold(self, device: torch.device) -> None:
        pass


def _refuse_signs(y: Any, schema: Schema) -> None:
    if schema.classes == 2 and not (schema.class_names or schema.context) and set(np.unique(as_numpy(y))) == {-1, 1}:
        raise ValueError(
            "y holds only -1 and 1, and -1 stands for an unknown label. For two classes of those names, build the VAE "
            "with classes=[-1, 1]. If -1 does mean unknown, write NaN"
        )
