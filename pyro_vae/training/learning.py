"""What a model learns from its training rows apart from the weights: scales, names, and what the rows lack."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ..data import Batch, Rows
from ..data.survey import absences, with_rare_values
from ..files import is_plain, pack, unpack
from ..inference import labels
from ..inference.tracer import Tracer
from ..model import Model
from ..parts import initializing, past
from ..runtime import CPU, first_tensor, on_its_device, running, seeded
from . import starting


def draw_sample(rows: Rows) -> Batch:
    """The rows that scales are set from: up to four million cells, and at least 256 rows."""
    return rows.sample(max(256, rows.block))


def initialize(model: Model, rows: Rows, sample: Batch, kinds: Iterable[str]) -> None:
    """Set these parts' scales and starting values from a sample of the rows, and bring the schema up to date."""
    kinds, schema = list(kinds), model.schema
    unseen, cells = absences(rows)
    if past.past_of(model.decoder).rows > 0 or "decoder" not in kinds:  # it has seen other rows too
        unseen, cells = unseen & set(schema.unseen_labels), cells & set(schema.empty_cells)
    if kinds:
        set_scales(model, with_rare_values(sample, rows), kinds)
    if {"encoder", "decoder"} <= set(kinds) and (anchor := first_tensor(model)).device.type in ("cpu", "cuda"):
        with running(model):
            starting.from_components(model, sample.x.to(anchor.device))
    names: Any = {"columns": rows.schema.columns, "context_columns": rows.schema.context_columns}
    model.schema = replace(schema, **names, unseen_labels=tuple(sorted(unseen)), empty_cells=tuple(sorted(cells)))


def set_scales(model: Model, sample: Batch, kinds: list[str]) -> None:
    """Show these parts the rows."""
    device = first_tensor(model).device
    with _visiting(model, CPU if device.type == "mps" else device):  # statistics are in float64, which MPS lacks
        anchor = first_tensor(model)
        x, y = model.schema.usual(sample).to(anchor.device)
        y = None if y is None else model.schema.one_hot(labels.drawn(model.schema, y), anchor.dtype)
        for kind in reversed(kinds):  # the prior comes last, since it may use the encoder
            # A prior that borrows a conditioned encoder needs the contexts too.
            shown = (
                y[:, model.schema.seen_by(kind)]
                if y is not None and kind in (*model.config.conditioned, "prior")
                else None
            )
            initializing.initialize(model.parts[kind], Batch(x, shown), anchor.dtype)


def create_site_parameters(tracer: Tracer, sample: Batch) -> None:
    """Run the model on real rows, which gives each `pyro.param` site its first value and makes it a weight."""
    model = tracer.model
    if model.site_parameters.constraints and not tracer.structure.fault:
        with seeded(0, first_tensor(model).device), running(model), on_its_device(model):
            tracer.run(sample.pick(slice(tracer.capacity)).to(first_tensor(model).device))


def set_provisional_scales(model: Model, data: Any, rows: Rows) -> None:
    """Give new parts their scales, so that any loop can train them. `fit` sets them again, from its own rows.

    `rows` are those of the data, without any `y`.
    """
    tracer, kinds = Tracer(model), [kind for kind, part in model.parts.items() if not past.past_of(part).rows]
    with seeded(0):
        rows.schema = replace(rows.schema, support=tracer.support(), missing=model.missing)
        sample = None
        if model.schema.y_width:
            sample = _sample_if_sound(lambda: tracer.open(data))
        if sample is None and not model.context:  # labels may come only with `fit`. They have no units, as contexts do
            sample = _sample_if_sound(lambda: rows)
            kinds = [kind for kind in kinds if kind != "prior" or not model.classes]
        if sample is None:
            return
        set_scales(model, sample, kinds)
    for kind in kinds:
        past.past_of(model.parts[kind]).rows = past.PROVISIONAL


def _sample_if_sound(open_rows: Callable[[], Rows]) -> Batch | None:
    """A sample of the rows, or None if they have a fault, which `fit` will name."""
    try:
        rows = open_rows()
        if rows.index is None:  # a stream must be read to be counted
            rows.check()
        sample = with_rare_values(rows.sample(max(16, rows.block)), rows)
        rows.schema.check(sample)
    except ValueError, TypeError:
        return None
    return sample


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
        "label_shares": list(schema.label_shares),
        "empty_cells": list(schema.empty_cells),
        "parts": {kind: past.describe(part) for kind, part in model.parts.items()},
        "untrained_rows": dict(model.untrained_rows),
    }


def set_record(model: Model, record: dict[str, Any]) -> None:
    """The inverse of `get_record`."""
    names: Any = {
        key: record[key] and [unpack(name, {}) for name in record[key]] for key in ("columns", "context_columns")
    }
    lacking: Any = {key: tuple(record[key]) for key in ("unseen_labels", "empty_cells", "label_shares")}
    model.schema = replace(model.schema, **names, **lacking)
    model.untrained_rows = dict(record["untrained_rows"])
    for kind, part in model.parts.items():
        past.recall(part, record["parts"][kind])
