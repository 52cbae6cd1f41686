"""The loss of one batch, for a loop that knows only torch."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..data import Batch
from ..inference.tracer import Tracer
from ..model import Model
from ..parts import past
from ..runtime import first_tensor, on_its_device, running, seeded, warn
from . import learning
from .objectives import Objective
from .plan import hiding_for


def mean_loss(model: Model, x: Any, y: Any) -> Tensor:
    """`VAE.loss`."""
    learns = model.training and torch.is_grad_enabled()
    batch = _checked(Tracer(model), x, y)
    if learns:
        _note_training(model, batch)
    tracer, count = Tracer(model), len(list(model.site_parameters.parameters()))
    tracer.require_elbo()
    tracer.refuse_enumeration()
    draws = 2 if tracer.structure.discrete else 1  # each is the baseline of the other's gradient
    objective = Objective(tracer, first_tensor(model).new_ones(()), draws, hiding=hiding_for(tracer))
    with running(model, training=None), on_its_device(model):
        loss = objective.measure(model.model, model.guide, *batch).surrogate / len(batch.x)
    if learns and len(list(model.site_parameters.parameters())) > count:
        warn(
            "the model's pyro.param sites have only now become weights, so an optimizer that was made earlier lacks "
            "them: call vae.initialize(data) before you make it"
        )
    return loss


def _checked(tracer: Tracer, x: Any, y: Any) -> Batch:
    schema = replace(tracer.model.schema, support=tracer.support())
    x = schema.rows(x) if isinstance(x, Tensor) else schema.to_tensor(x)
    x = x if x.dtype == torch.float64 else x.float()
    batch = Batch(x, schema.read_y(y, len(x)) if schema.y_width else None)
    try:
        schema.check(batch)
    except ValueError as error:
        if schema.layout is not None:
            error.add_note("vae.loss takes a tensor as vae.schema.to_tensor gives it.")
        raise
    return batch.to(first_tensor(tracer.model).device)


def _note_training(model: Model, batch: Batch) -> None:
    """From now on the weights belong to their scales. A part that has none takes them from this batch."""
    for part in model.parts.values():
        past.take_back(part)
    if new := [kind for kind, part in model.parts.items() if not past.past_of(part).rows]:
        with seeded(0, batch.x.device):
            learning.set_scales(model, Batch(batch.x.detach(), batch.y), new)
    for part in model.parts.values():
        past.past_of(part).rows = max(past.past_of(part).rows, past.TRIAL + 1)
    schema = model.schema
    if schema.unseen_labels or schema.empty_cells:
        labels = set() if batch.y is None else set(schema.labels(batch.y).flatten().tolist())
        empty = batch.x.isnan().flatten(1).all(0).tolist()
        model.schema = replace(
            schema,
            unseen_labels=tuple(label for label in schema.unseen_labels if label not in labels),
            empty_cells=tuple(cell for cell in schema.empty_cells if empty[cell]),
        )
