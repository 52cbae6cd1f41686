"""Rows that come from a `Dataset` or a `DataLoader`."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset

from ..runtime import CPU, seeded
from .batch import Batch
from .containers import as_numpy, take
from .domain import unwrapped
from .items import as_given, as_pair, collate
from .rows import Indexed, Rows
from .schema import Schema

_LOADER_OPTIONS = (
    *("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context", "pin_memory", "timeout"),
    *("persistent_workers", "prefetch_factor"),
)


class _Wanted:
    """A batch sampler that gives the batches it was last handed."""

    batches: Sequence[Tensor] = ()

    def __iter__(self) -> Iterator[list[int]]:
        return (index.tolist() for index in self.batches)


class Items(Indexed):
    """Rows of a map-style dataset, read again each time so that its augmentations stay alive."""

    recheck = True

    def __init__(self, schema: Schema, dataset: Any, loader: DataLoader | None = None):
        super().__init__(schema)
        dataset = unwrapped(dataset)
        self.dataset, self.index = dataset, torch.arange(len(dataset))
        self.sampler: Any = None  # the loader's batches, unless they are a plain shuffle
        options = {}
        if loader is not None:
            self.index, self.sampler = _sampled(loader), _batch_sampler(loader)
            self.batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
            options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        if options.get("collate_fn", torch_data.default_collate) is torch_data.default_collate:
            options["collate_fn"] = partial(collate, split=schema.split)
        # One loader serves every reading, of subsets too, so that persistent workers start once. With a generator
        # of its own it leaves the global one alone, as reading an array does.
        self.wanted, self.generator = _Wanted(), torch.Generator()
        self.loader = DataLoader(dataset, batch_sampler=self.wanted, generator=self.generator, **options)

    def fetch(self, batches: list[Tensor]) -> Iterator[Batch]:
        self.wanted.batches = batches
        self.generator.manual_seed(torch.initial_seed())
        return map(self._with_assumed, map(partial(_unpack, self), self.loader), batches, strict=True)

    def ordering(self) -> str:
        if self.sampler is None:
            return super().ordering()
        inner = getattr(self.sampler, "sampler", self.sampler)
        weights = (
            f", weights {zlib.crc32(inner.weights.cpu().numpy().tobytes()):x}"
            if type(inner) is torch_data.WeightedRandomSampler
            else ""
        )
        return f"a loader's sampler{weights}, {self.steps(self.batch_size or 1)} steps"

    def _labels(self) -> Any:
        return _second(self.schema.split(self.dataset[position]) for position in self.index.tolist())

    def order(self, size: int, seed: int) -> list[Tensor]:
        if self.sampler is None:
            return super().order(size, seed)
        member = torch.zeros(len(self.dataset), dtype=torch.bool).index_fill_(0, self.index, True)
        with seeded(seed, CPU):
            batches = [torch.as_tensor(index, device=CPU) for index in self.sampler]
        return [kept for index in batches if len(kept := index[member[index]])]

    def steps(self, size: int) -> int:
        if self.sampler is None:
            return super().steps(size)
        return len(self.sampler) if hasattr(self.sampler, "__len__") else len(self.order(size, 0))

    def skip(self, epochs: int) -> None:
        for _ in range(epochs if self.sampler is not None else 0):
            self.order(1, 0)


class Stream(Rows):
    """Rows that come only one after another, from an `IterableDataset` or a loader of ready batches."""

    def __init__(self, schema: Schema, source: Any):
        super().__init__(schema)
        self.source = source
        self.is_loader = isinstance(source, DataLoader)
        self.batch_size = source.batch_size if self.is_loader else None
        self.own_batches = self.is_loader and not self.batch_size  # its items are batches, which are kept as they are

    def _chunks(self, source: Any) -> Iterator[Batch]:
        """The source's batches, less the rows that are not in `index`."""
        split = self.schema.split
        if not self.is_loader:
            source = DataLoader(
                source, min(self.block, 256), collate_fn=partial(collate, split=split), generator=torch.Generator()
            )
        start = 0
        for collated in source:
            if self.own_batches and split is as_pair and self.schema.is_one_row(_shape(collated)):
                collated = collate([collated])
            batch = _unpack(self, collated)
            stop = start + len(batch.x)
            if self.index is not None:
                first, last = torch.searchsorted(self.index, torch.tensor([start, stop])).tolist()
                batch = batch.pick(self.index[first:last] - start)
            start = stop
            if len(batch.x):
                yield batch
        if self.index is not None and not start:
            raise ValueError("the dataset gave no rows when it was read again: its __iter__ must start afresh")

    def read(self, size: int) -> Iterator[Batch]:
        source = self.source
        if self.is_loader and not isinstance(source.dataset, IterableDataset):  # undo its shuffling
            source = DataLoader(source.dataset, None, sampler=_sampled(source).tolist(), collate_fn=source.collate_fn)
        return _regroup(self._chunks(source), size)

    def epoch(self, size: int, seed: int, share: slice) -> Iterator[Batch | None]:
        for batch in self._chunks(self.source) if self.own_batches else self._shuffled(size, seed):
            self.schema.check(batch)
            batch = batch.pick(share)
            yield batch if len(batch.x) else None

    def _shuffled(self, size: int, seed: int) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(seed)
        for block in self.read(size * math.ceil(self.block / size)):
            yield from map(block.pick, torch.randperm(len(block.x), generator=generator).split(size))

    def steps(self, size: int) -> int:
        return sum(1 for _ in self._chunks(self.source)) if self.own_batches else super().steps(size)

    def _labels(self) -> Any:
        found = None if self.is_loader else _second(map(self.schema.split, self.source))
        return None if found is None or self.index is None else found[self.index.numpy()]


def listed(data: Any) -> Any:
    """A dataset's or a loader's items as a list of rows and one of labels, or None. Other data is left as it is."""
    if not isinstance(data, (torch_data.Dataset, DataLoader)):
        return data
    dataset: Any = data.dataset if isinstance(data, DataLoader) else data
    if not isinstance(dataset, IterableDataset):
        positions = _sampled(data).tolist() if isinstance(data, DataLoader) else range(len(dataset))
        dataset = map(dataset.__getitem__, positions)
    pairs = [as_given(item[0] if isinstance(item, tuple) and len(item) == 1 else item) for item in dataset]
    return [x for x, _ in pairs], [y for _, y in pairs] if any(y is not None for _, y in pairs) else None


def _unpack(rows: Rows, collated: Any) -> Batch:
    """A batch from what a `collate_fn` returned."""
    x, y = rows.schema.split(collated)
    if rows.schema.split is as_pair and isinstance(x, (dict, list, tuple)):
        raise TypeError(f"each item of a dataset must be an array x, a pair (x, y) or a dict, not a {type(x).__name__}")
    wanted = rows.schema.y_width and y is not None
    return rows.batch(rows.schema.to_tensor(x), take(rows.schema.y_array(y)) if wanted else None)


def _batch_sampler(loader: DataLoader) -> Any:
    """The batches that a loader asks for, or None if a plain shuffle serves."""
    sampler: Any = loader.sampler
    # `shuffle=False` is only DataLoader's default, and rows that are sorted would train badly in their order.
    if type(sampler) is torch_data.SequentialSampler and loader.batch_size:
        shuffling = torch_data.RandomSampler(sampler.data_source)
        return torch_data.BatchSampler(shuffling, loader.batch_size, True) if loader.drop_last else None
    plain = type(sampler) is torch_data.RandomSampler and not (sampler.replacement or sampler.generator)
    if plain and not (loader.drop_last or loader.generator) and len(sampler) == len(loader.dataset):  # type: ignore[arg-type]
        return None
    return loader.batch_sampler


def _sampled(loader: DataLoader) -> Tensor:
    """The rows that a loader covers, each once and not shuffled."""
    batched = loader.batch_sampler is not None and loader.batch_size is None
    sampler: Any = getattr(loader.batch_sampler, "sampler", None) if batched else loader.sampler
    if isinstance(sampler, torch_data.DistributedSampler):
        raise ValueError("leave out the DistributedSampler: fit shares each batch among the processes itself")
    if isinstance(sampler, torch_data.RandomSampler):
        return torch.arange(len(sampler.data_source))
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        return sampler.weights.nonzero().flatten().cpu()
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        return torch.as_tensor(sampler.indices, dtype=torch.long, device=CPU)
    orders = []
    for seed in range(2):
        with seeded(seed, CPU):
            drawn = sampler if sampler is not None else (i for batch in loader.batch_sampler or () for i in batch)
            orders.append(torch.tensor(list(drawn), dtype=torch.long))
    return orders[0] if torch.equal(*orders) else torch.cat(orders).unique()


def _second(pairs: Iterable[tuple[Any, Any]]) -> np.ndarray | None:
    """The labels of items, if each has one."""
    labels = []
    for _, label in pairs:
        if label is None or np.ndim(label):
            return None
        labels.append(as_numpy(label))
    return np.array(labels)


def _shape(item: Any) -> tuple[int, ...]:
    return tuple(as_pair(item)[0].shape)


def _regroup(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    """The same rows in batches of `size`."""
    held: list[Batch] = []
    count = 0
    for batch in batches:
        held.append(batch)
        count += len(batch.x)
        if count >= size:
            joined, whole = Batch.join(held), count - count % size
            yield from (joined.pick(slice(start, start + size)) for start in range(0, whole, size))
            held, count = [joined.pick(slice(whole, None))], count - whole
    if count:
        yield Batch.join(held)
