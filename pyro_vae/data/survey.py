"""What `fit` learns about rows by reading them: their identity, and what they lack."""

import copy
import hashlib
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..runtime import seeded
from .batch import Batch
from .loaders import Stream
from .rows import Arrays, Rows


class Survey(NamedTuple):
    """The identity of a data set, whichever container or dtype holds it.

    Rows that differ at each reading, as augmented ones do, are known only by their positions and labels.
    """

    keys: np.ndarray  #: a random-looking number for each row, which follows from its values and not its position
    checksum: str  #: of every x and y, in order
    repeatable: bool
    labels: Tensor | None  #: each row's, if the model has classes

    def identity(self) -> str:
        """A checksum of x that is the same for the rows in any order."""
        return f"{self.keys.sum():016x}"


def survey(rows: Rows) -> Survey:
    """Check every row, and take the data's identity."""
    with seeded(0):
        if isinstance(rows, Arrays) and rows.redraw:  # the probabilities are the data
            rows = copy.copy(rows.check())
            rows.redraw = False
            batches = rows.read(rows.chunk)
        else:
            batches = rows.batches(rows.chunk)
        pieces, labels = [], []
        for batch in batches:
            pieces.append(_hashes(batch, rows.schema.ragged))
            if rows.schema.classes and batch.y is not None:
                labels.append(rows.schema.labels(batch.y).long().cpu())
        hashes = np.concatenate(pieces, 1)
    varies = np.zeros(2, bool)
    if not isinstance(rows, Arrays):
        with seeded(1):
            again = _hashes(next(rows.read(min(256, rows.chunk))))
        varies = (again != hashes[:, : again.shape[1]]).any(1)
        hashes[varies] = np.arange(len(rows), dtype=np.uint64)
    # Equal rows get different keys, by how many of their kind come before them.
    order = hashes[0].argsort(kind="stable")
    ranked, keys = hashes[0, order], np.empty(len(rows), np.uint64)
    keys[order] = _scramble(_scramble(ranked) + (np.arange(len(rows)) - ranked.searchsorted(ranked)).astype(np.uint64))
    checksum = hashlib.sha256(hashes.astype("<u8").tobytes()).hexdigest()[:16]
    return Survey(keys, checksum, not varies[0], torch.cat(labels) if labels else None)


def _hashes(batch: Batch, ragged: bool = False) -> np.ndarray:
    """A number for each row's x, above one for its y. Saved runs hold checksums of these, so they must not change."""
    x = batch.x.float() if ragged else batch.x
    hashes = np.stack([np.zeros(len(x), np.uint64) if part is None else _hash(part) for part in (x, batch.y)])
    if ragged:  # so that padding adds nothing
        hashes[0] -= _hash(torch.full_like(x[:1], math.nan))
    return hashes


def _hash(values: Tensor) -> np.ndarray:
    """A weighted sum of each row's bits. What float32 cannot hold of a value is added as a second number."""
    values = values.cpu().reshape(len(values), -1).nan_to_num(math.inf)
    halves = [values.float()]
    if values.dtype == torch.float64:
        halves.append((values - halves[0]).nan_to_num_(0).float())
    weights = _weights(values.shape[1])
    # Adding zero turns −0 into 0.
    sums = [(half + 0.0).view(torch.int32).long().mul_(weights[k]).sum(1) for k, half in enumerate(halves)]
    return torch.stack(sums).sum(0).numpy().view(np.uint64)


@lru_cache(8)
def _weights(cells: int) -> Tensor:
    odd = _scramble(np.arange(2 * cells, dtype=np.uint64)) | np.uint64(1)
    return torch.from_numpy(odd.view(np.int64)).reshape(2, cells)


def _scramble(values: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014)."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values


def absences(rows: Rows) -> tuple[set[int], set[int]]:
    """The labels that no row has, and the cells that are NaN in every row."""
    schema = rows.schema
    has_cells = schema.missing and not schema.ragged
    labels, cells = set(range(schema.classes)), torch.full((math.prod(schema.shape),), has_cells)
    for x, y in rows.read(rows.chunk) if schema.classes or has_cells else ():
        cells &= has_cells and x.isnan().flatten(1).all(0).cpu()
        if labels and y is not None:
            labels -= set(schema.labels(y).long().unique().tolist())
        if not labels and not cells.any():
            break
    return labels, set(cells.nonzero().flatten().tolist())


def with_rare_values(sample: Batch, rows: Rows) -> Batch:
    """The sample of a real table, with one more row if a column that varies would seem constant or empty in it."""
    if (
        len(sample.x) == len(rows)
        or len(rows.schema.shape) > 1
        or rows.schema.ragged
        or rows.schema.support.is_discrete
    ):
        return sample
    usual = sample.x.nan_to_num(-math.inf).amax(0)
    unvaried = ((sample.x == usual) | sample.x.isnan()).all(0)
    extra, sought = Batch.join([sample.pick(slice(1))]), unvaried.clone()
    for x, _ in rows.read(rows.chunk) if sought.any() else ():
        other, row = ((x != usual) & ~x.isnan() & sought).byte().max(0)
        extra.x[0] = torch.where(other.bool(), x.gather(0, row[None])[0], extra.x[0])
        sought &= ~other.bool()
        if not sought.any():
            break
    return sample if torch.equal(sought, unvaried) else Batch.join([sample, extra])


def seems_sorted(rows: Rows, sample: Batch) -> bool:
    """Whether a stream begins with rows unlike a random sample of it, further than training can shuffle."""
    if not isinstance(rows, Stream):
        return False
    size = 256 if rows.own_batches else rows.block
    first, overall = (batch.x.cpu().flatten(1).double() for batch in (next(rows.read(size)), sample))
    variance = (overall - overall.nanmean(0)).square().nanmean(0)
    shift = ((first.nanmean(0) - overall.nanmean(0)).square() / variance)[variance > 0].nanmean()
    return len(rows) > size and bool(shift > 0.05 + 20 / len(first))


class EvenSample:
    """Up to `most` evenly spaced rows of batches that pass by once."""

    def __init__(self, most: int):
        self.most, self.stride, self.seen = most, 1, 0
        self.pieces: list[Batch] = []

    def add(self, batch: Batch) -> None:
        self.pieces.append(Batch.join([batch.pick(slice(-self.seen % self.stride, None, self.stride))]))
        self.seen += len(batch.x)
        while self.seen > self.most * self.stride:
            self.pieces, self.stride = [Batch.join(self.pieces).pick(slice(None, None, 2))], 2 * self.stride
