"""What is trained beside the model's densities: the encoder's and the decoder's own losses, and a penalty.

None of it enters a reported likelihood. A prior's own loss is in `Run`, since the verbs must know of it too.
"""

from collections.abc import Callable
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..data import Batch
from ..distributions.adapter import Adapter
from ..inference.structure import arguments
from ..inference.tracer import Tracer
from ..inference.traces import Run
from ..parts import contract
from ..runtime import first_tensor, signature

type Penalty = Callable[..., Tensor]  #: `f(vae, x, z)` gives one number for a batch


def parts_with_losses(tracer: Tracer) -> list[str]:
    """The parts that the model calls, and that have a loss of their own."""
    model, structure = tracer.model, tracer.structure
    kinds = [kind for kind in ("encoder", "decoder") if kind in structure.used and contract.loss_of(model.parts[kind])]
    if "decoder" in kinds and structure.data_site is None:
        raise ValueError("the decoder has a loss of its own, so the model must observe whole rows, at a site named 'x'")
    return ["prior"] * structure.own_loss + kinds


class DecoderLoss(Messenger):
    """Has the site of the data scored by minus the decoder's loss, in place of its density."""

    def __init__(self, tracer: Tracer):
        super().__init__()
        self.name, self.loss = tracer.data_site(), contract.loss_of(tracer.model.decoder)

    def _pyro_sample(self, site: Any) -> None:
        if site["name"] == self.name:
            site["fn"] = _ScoredByLoss(site["fn"], loss=self.loss)

    def apply(self, run: Run) -> tuple[Run, Tensor, Tensor | None]:
        """The same for a run that has been made. Also the losses, and which of them are the density, if it tells."""
        site: Any = dict(run.model[self.name], densities={})
        self._pyro_sample(site)
        trained = Run(run.guide, run.model | {self.name: site}, run.plates, run.draws, run.rows, repeated=run.repeated)
        losses, plain = -trained.density(site), site["fn"].plain
        return trained, losses, None if plain is None else run.by_row(site, plain).all(2)


class _ScoredByLoss(Adapter):
    plain: Tensor | None = None

    def log_prob(self, x: Tensor) -> Tensor:
        assert self.loss is not None
        found = self.loss(self.dist.dist if isinstance(self.dist, Adapter) else self.dist, x)
        losses, plain = found if isinstance(found, tuple) else (found, None)
        shape = torch.broadcast_shapes(self.batch_shape, x.shape[: x.ndim - len(self.event_shape)])
        self.plain = None if plain is None else plain.expand(shape)
        return -contract.one_for_each("decoder", losses, shape)


def encoder_loss(tracer: Tracer, batch: Batch) -> Tensor:
    """One number for each row."""
    model, dtype = tracer.model, first_tensor(tracer.model).dtype
    x, y, _ = model.prepare(arguments(model, batch)[0], batch.y)
    given = (
        [x, y[..., model.schema.seen_by("encoder")]] if y is not None and "encoder" in model.config.conditioned else [x]
    )
    found = model.encoder.loss(*(contract.cast(model.encoder, value, dtype) for value in given))  # type: ignore[operator, arg-type]
    return contract.one_for_each("encoder", found, batch.x.shape[:1])


def penalties(penalty: Penalty, tracer: Tracer, batch: Batch, run: Run) -> Tensor:
    """The penalty at each of a run's draws. It gets `y`, as the parts do, if its signature names it."""
    model, dtype = tracer.model, first_tensor(tracer.model).dtype
    wants_y = "y" in signature(getattr(penalty, "forward", penalty)).parameters
    extra = {"y": None if batch.y is None else model.schema.one_hot(batch.y, dtype).to(dtype)} if wants_y else {}
    x = batch.x if model.needs_float64 else batch.x.to(dtype)
    found = [penalty(model, x, z, **extra) for z in tracer.side_by_side(run)]
    if not isinstance(found[0], Tensor) or found[0].numel() != 1:
        raise ValueError(
            "penalty must give a tensor with one number for the whole batch, such as a mean over its rows, not "
            + (f"the shape {tuple(found[0].shape)}" if isinstance(found[0], Tensor) else f"a {type(found[0]).__name__}")
        )
    return torch.stack([value.reshape(()).to(dtype) for value in found])
