"""How a VAE calls its parts where rows have steps, and may differ in their number."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..distributions import to_pyro
from ..distributions.adapter import Adapter
from ..distributions.steps import Linked, Unlinked
from ..runtime import signature
from . import contract

#: While `model` or `guide` runs on ragged rows: which steps of each come before its end.
present_steps: ContextVar[Tensor | None] = ContextVar("present_steps", default=None)


def takes_past(prior: Any) -> bool:
    """Whether this prior, or its class, gives the distribution of each step from those before it."""
    return hasattr(prior, "forward") and "past" in signature(prior.forward).parameters


def for_each_step(value: Tensor, steps: int) -> Tensor:
    return value[..., None, :].expand(*value.shape[:-1], steps, -1)


def for_decoder(
    decoder: nn.Module, z: Tensor, y: Tensor | None, stepwise: bool, steps: int
) -> tuple[Tensor, Tensor | None]:
    """`z` and `y` with the same leading axes. For a decoder that says `decodes_steps`, the last of those is steps."""
    if not getattr(decoder, "decodes_steps", False):
        if stepwise:
            raise ValueError(f"a {type(decoder).__name__} decodes one z for each row: choose a prior such as 'maf'")
        return z, None if y is None else y.expand(*z.shape[:-1], -1)
    z = z if stepwise else for_each_step(z, steps)
    return z, None if y is None else y[..., None, :].expand(*z.shape[:-1], -1)


def prior_over_steps(prior: nn.Module, y: Tensor | None, present: Tensor, zeros: Tensor) -> Adapter:
    """The prior over all steps. One that knows no past is the same for each, and draws them apart."""
    present = present if y is None else present.expand(*torch.broadcast_shapes(y.shape[:-1], present.shape[:-1]), -1)
    if takes_past(prior):
        return Adapter(Linked(lambda past, state: advance(prior, past, state, y), present, zeros))
    y = None if y is None else for_each_step(y, present.shape[-1])
    steps = Unlinked(to_pyro(contract.call_prior(prior, y, zeros.dtype)), present)
    loss = contract.own_loss(prior, y, zeros.dtype)
    return Adapter(steps, loss=None if loss is None else lambda z: (loss(z) * present).sum(-1))


def advance(prior: Any, past: Tensor, state: Any, y: Tensor | None) -> tuple[Distribution, Any]:
    """A prior without the method `advance` keeps no state, so it reads all earlier steps again."""
    resumes = hasattr(prior, "advance")
    past = past if resumes or state is None else torch.cat([state, past], -2)
    context = {} if y is None else {"y": contract.cast(prior, y, past.dtype)[..., None, :].expand(*past.shape[:-1], -1)}
    return prior.advance(past, state, **context) if resumes else (prior(past, **context), past)


def refuse_foresight(prior: nn.Module, y: Tensor | None, zeros: Tensor) -> None:
    """Raise an error if a step's distribution changes with its own latents or later ones: that is no density."""
    past = torch.randn(1, 8, len(zeros)).to(zeros)
    other = torch.cat([past[:, :4], past[:, 4:] + 1], 1)
    y = None if y is None else y[:1]
    before, after = (advance(prior, value, None, y)[0].log_prob(past)[:, :4] for value in (past, other))
    if not (zeros.is_meta or torch.allclose(before, after, 1e-4, 1e-5)):
        raise ValueError(
            "the prior looks ahead: its distribution for step t may depend on past[..., : t + 1, :], but no later ones"
        )
