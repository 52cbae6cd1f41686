"""What a model learns from its training rows apart from the weights: scales, names, and what the rows lack."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ..data import Batch, Rows
from ..data.survey import absences, with_rare_values
from ..files import is_plain, pack, unpack
from ..model import Model
from ..parts import initializing
from ..runtime import CPU, first_tensor


def draw_sample(rows: Rows) -> Batch:
    """The rows that scales are set from: up to four million cells, and at least 256 rows."""
    return rows.sample(max(256, rows.block))


def initialize(model: Model, rows: Rows, sample: Batch, kinds: Iterable[str]) -> None:
    """Set these parts' scales and starting values from a sample of the rows, and bring the schema up to date."""
    kinds, schema, device = list(kinds), model.schema, first_tensor(model).device
    labels, cells = absences(rows)
    if initializing.rows_seen(model.decoder) or "decoder" not in kinds:  # it has seen other rows too
        labels, cells = labels & set(schema.unseen_labels), cells & set(schema.empty_cells)
    if kinds:
        # Statistics are taken in float64, which MPS lacks.
        with _visiting(model, CPU if device.type == "mps" else device):
            anchor = first_tensor(model)
            x, y = with_rare_values(sample, rows).to(anchor.device)
            y = None if y is None else schema.one_hot(y, anchor.dtype)
            for kind in reversed(kinds):  # the prior comes last, since it may use the encoder
                # A prior that borrows a conditioned encoder needs the contexts too.
                shown = y if kind in model.config.conditioned or kind == "prior" else None
                initializing.initialize(model.parts[kind], Batch(x, shown), anchor.dtype)
    names: Any = {"columns": rows.schema.columns, "context_columns": rows.schema.context_columns}
    model.schema = replace(schema, **names, unseen_labels=tuple(sorted(labels)), empty_cells=tuple(sorted(cells)))


@contextmanager
def _visiting(model: Model, device: torch.device) -> Iterator[None]:
    home = first_tensor(model).device
    try:
        model.to(device)
        yield
    finally:
        model.to(home)


def get_record(model: Model) -> dict[str, Any]:
    """All of that which is in no tensor, as JSON."""
    schema = model.schema
    names = {"columns": schema.columns, "context_columns": schema.context_columns}
    return {
        **{
            key: found and [pack(name if is_plain(name) else str(name)) for name in found]
            for key, found in names.items()
        },
        "unseen_labels": list(schema.unseen_labels),
        "empty_cells": list(schema.empty_cells),
        "initialized_from_rows": {kind: initializing.rows_seen(part) for kind, part in model.parts.items()},
        "untrained_rows": dict(model.untrained_rows),
    }


def set_record(model: Model, record: dict[str, Any]) -> None:
    """The inverse of `get_record`."""
    names: Any = {
        key: record[key] and [unpack(name, {}) for name in record[key]] for key in ("columns", "context_columns")
    }
    lacking: Any = {key: tuple(record[key]) for key in ("unseen_labels", "empty_cells")}
    model.schema = replace(model.schema, **names, **lacking)
    model.untrained_rows = dict(record["untrained_rows"])
    for kind, part in model.parts.items():
        initializing.set_rows_seen(part, record["initialized_from_rows"][kind])
