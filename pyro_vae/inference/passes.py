"""One pass of a computation over all rows, in pieces that fit the device."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ..data import Batch, Rows
from ..model import Model
from ..parts.initializing import check_units
from ..runtime import first_tensor, running
from . import labels
from .tracer import Tracer

type Cells = Any  #: rows of the model: a tensor or, if they are ragged, a list of them


def per_row(tracer: Tracer, rows: Rows, compute: Callable[[Batch], Tensor], draws: int = 1, **options: bool) -> Tensor:
    """`compute` of each batch, joined on the CPU. The arguments are those of `_pieces`."""
    with running(tracer.model):
        pieces = _pieces(tracer, rows, compute, draws, **options)
        return torch.cat(list(pieces)) if rows.index is None else joined(pieces, len(rows))


def per_cell(tracer: Tracer, rows: Rows, compute: Callable[[Batch], Tensor], draws: int = 1, **options: bool) -> Cells:
    """The same for results that are as long as their rows."""
    if not rows.schema.ragged:
        return per_row(tracer, rows, compute, draws, **options)
    with running(tracer.model):
        return [row for piece in _pieces(tracer, rows, compute, draws, **options) for row in piece]


def by_copy(rows: Cells) -> list[Cells]:
    """From rows that each have an axis of copies, the rows of each copy."""
    return list(rows.unbind(1)) if isinstance(rows, Tensor) else [list(copy) for copy in zip(*rows, strict=True)]


def _pieces(
    tracer: Tracer,
    rows: Rows,
    compute: Callable[[Batch], Tensor],
    draws: int,
    *,
    any_units: bool = False,
    guess: bool = True,
) -> Iterator[Tensor]:
    """`compute` of each batch, on the CPU. Batches leave room for that many draws of each row.

    With `guess`, it gets each unknown label at its most probable.
    """

    def of_batch(batch: Batch) -> Tensor:
        refuse_unseen(tracer.model, batch.y, "embedded or scored")
        return compute(labels.likeliest(tracer, batch) if guess else batch)

    if not any_units and rows.schema.support is constraints.real and len(rows.schema.shape) > 1:
        check_units(tracer.model.encoder, rows.head(8).to(first_tensor(tracer.model).device).x)
    for batch in rows.batches(max(1, tracer.capacity // draws)):
        yield from tracer.on_device(batch, of_batch, draws)


def joined(pieces: Iterable[Tensor], total: int) -> Tensor:
    """Join tensors without holding them twice."""
    whole, start = torch.empty(0), 0
    for piece in pieces:
        if not start:
            whole = piece.new_empty(total, *piece.shape[1:], device="cpu")
        if start + len(piece) <= total:
            whole[start : start + len(piece)] = piece
        start += len(piece)
    if start != total:
        raise ValueError(f"{total} items gave {start} rows: a collate_fn must keep one row for each item")
    return whole


def refuse_unseen(model: Model, y: Tensor | None, verb: str) -> None:
    schema = model.schema
    if y is not None and schema.unseen_labels and not schema.is_blend(y):
        for label in set(schema.labels(y).long().tolist()) & set(schema.unseen_labels):
            raise ValueError(
                f"no training row had the label {schema.label(label)!r}, so it cannot be {verb}: fit on some first, "
                "or learn it by extend"
            )
