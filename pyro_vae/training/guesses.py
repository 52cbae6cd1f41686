"""Training on rows whose labels are not all known."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from ..data import Batch, Indexed, Rows
from ..data.labels import UNKNOWN
from ..inference import labels, passes, verbs
from ..inference.tracer import Tracer
from ..parts.contract import KINDS
from ..parts.past import is_untrained
from ..registry import PRIORS, Recipe
from ..runtime import running
from . import learning
from .spreading import spread

FIRST_STAGE = 30  #: the most epochs before labels are spread
UPDATES = 12  #: how often a model that knows its labels is asked for them in a run
MAX_BELIEFS = 2**28  #: rows times classes


def shares_of(told: Tensor, classes: int) -> Tensor:
    """Each label's share of those that are known."""
    counts = told[told != UNKNOWN].bincount(minlength=classes)
    return counts / counts.sum()


def leave_labels_to_the_prior(tracer: Tracer) -> None:
    """Rebuild a new model so that only its prior sees labels, unless its user has said which parts do.

    An unknown label then costs the prior's density once for each class, and not the whole model's. A coupled decoder
    would make too little use of z for that.
    """
    model = tracer.model
    if not model.specs or model.context or model.overrides_statement() or tracer.structure.coupled:
        return
    is_new = all(map(is_untrained, model.parts.values()))
    is_ours = not any(isinstance(model.specs[kind], nn.Module) for kind in KINDS) and not model.config.constructor
    if is_new and is_ours and Recipe(PRIORS, model.specs["prior"], model.shape, {}).takes("context"):
        model.reassemble(model.specs | {"conditioned": ("prior",)})


class Guesses:
    """The guide's distribution over each unknown label, from which every epoch draws one.

    A model that has learned its labels before gives that distribution itself. A new one has nothing to go by, so its
    run has two stages. In the first the labels are drawn blindly, and it learns embeddings that ignore them. Then the
    known labels are spread over those.

    Attributes:
        is_new: Whether the run has those two stages.
        settled: The number of epochs after which the labels mean something.
        beliefs: The probabilities for the rows that lack a label, once there are any.
    """

    def __init__(self, tracer: Tracer, rows: Rows, told: Tensor, epochs: int, saved: dict | None):
        schema = tracer.model.schema
        self.is_new = saved["is_new"] if saved else not schema.label_shares
        self.beliefs: Tensor | None = saved["beliefs"] if saved else None
        if not isinstance(rows, Indexed):
            raise ValueError("unknown labels are kept for each row, so they need arrays or a map-style dataset")
        if len(rows) * schema.classes > MAX_BELIEFS:
            raise ValueError(f"with unknown labels, the rows times the classes may be at most {MAX_BELIEFS:,}")
        seen = len(told[told != UNKNOWN].unique())
        if self.is_new and seen < 2:
            raise ValueError(
                "the model is conditional, and y is missing or has no two different labels: give some rows of each "
                "class their label, in a pair (x, y). If -1 is a class, name the classes, as classes=[-1, 1]"
            )
        if self.is_new and seen == schema.classes - 1 and not schema.class_names:
            raise ValueError(
                f"y holds unknown labels, and all classes but one, so -1 may be meant as a class. Name the classes: "
                f"with -1 among them if it is one, and otherwise as classes=range({schema.classes})"
            )
        self.tracer, self.rows, self.told, self.unknown = tracer, rows, told, told == UNKNOWN
        self.settled = min(FIRST_STAGE, max(epochs // 3, min(1, epochs - 1))) if self.is_new else 0
        self.period = -(-epochs // UPDATES)

    def get_state(self) -> dict:
        return {"is_new": self.is_new, "beliefs": self.beliefs}

    def draw(self, epoch: int) -> None:
        """Give the rows their labels for this epoch."""
        tracer, model, rows = self.tracer, self.tracer.model, self.rows
        shares = shares_of(self.told, model.classes) if self.is_new else model.schema.shares()
        if self.is_new and epoch == self.settled:
            rows.assume(shares.argmax().expand(len(rows)))
            z = passes.per_row(tracer, rows, tracer.embed_briefly, any_units=True)
            self.beliefs = spread(z.float(), self.told, shares)[self.unknown]
            model.schema = replace(model.schema, label_shares=tuple(shares.tolist()))
        elif not self.is_new and epoch % self.period == 0:
            self.beliefs = verbs.predicted(tracer, rows)[self.unknown].float()
        beliefs = shares.expand(int(self.unknown.sum()), -1) if self.beliefs is None else self.beliefs
        rows.assume(self.told.masked_scatter(self.unknown, torch.multinomial(beliefs, 1)))
        if self.is_new and epoch == self.settled and "prior" in model.config.conditioned:
            with running(model):  # what it started from, as `vamp` does from rows, had random labels
                learning.set_scales(model, learning.draw_sample(rows), ["prior"])


def labelled(tracer: Tracer, batch: Batch) -> Batch:
    """Held-out rows, each with its own label or else the model's guess. Without a density it can only draw one."""
    if batch.y is not None and not tracer.structure.has_density:
        return Batch(batch.x, labels.drawn(tracer.model.schema, batch.y))
    return labels.likeliest(tracer, batch)
