"""Distributions over a latent for each step of a row, with the event shape `(steps, latent)`.

Past a row's end the latents are standard normal, in the posterior and the prior alike. So padding adds nothing to the
KL term, and each of these is still a true density.
"""

import math
from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Size, Tensor
from torch.distributions import Distribution, constraints

from .adapter import support, to_pyro
from .helpers import cells_of, from_normal, mean, to_normal

#: From the latents before some new steps, and a state: the distribution of each of those steps, and the next state.
type Advance = Callable[[Tensor, Any], tuple[Distribution, Any]]


def over_steps(each: Distribution, present: Tensor) -> Distribution:
    """Independent steps. `each` has a batch axis for them, and `present` marks those before the row's end."""
    if isinstance(normal := cells_of(each), torch.distributions.Normal):  # which has better gradients and formulas
        inside = present[..., None]
        return dist.Normal(normal.loc.where(inside, 0), normal.scale.where(inside, 1)).to_event(2)
    return Unlinked(to_pyro(each, remember=True), present)


class Steps(Distribution):
    """A subclass supplies the density of each step, and draws."""

    arg_constraints: dict = {}  # noqa: RUF012
    support = constraints.independent(constraints.real, 2)
    has_rsample = True

    def __init__(self, present: Tensor, latent: int):
        super().__init__(present.shape[:-1], Size((present.shape[-1], latent)), validate_args=False)
        self.present = present

    def of_steps(self, z: Tensor) -> Tensor:
        """The log-density of each step, given the earlier ones."""
        raise NotImplementedError

    def log_prob(self, value: Tensor) -> Tensor:
        padding = -(value.square() + math.log(2 * math.pi)).sum(-1) / 2
        return self.of_steps(value).where(self.present, padding).sum(-1)

    def continued(self, z: Tensor, known: Tensor) -> Tensor:
        """`z` where a row's first steps are `known`, and after those a draw that follows them."""
        return z.where(known[..., None], self.sample(z.shape[: -2 - len(self.batch_shape)]))

    def _padded(self, z: Tensor) -> Tensor:
        return z.where(self.present[..., None], torch.randn_like(z))


class Unlinked(Steps):
    """Steps that do not depend on each other."""

    def __init__(self, each: Any, present: Tensor):
        super().__init__(present, each.event_shape[0])
        if support(each) is not constraints.real:
            raise ValueError("a latent for each step must be real, in the prior and in the posterior")
        self.each = each if each.batch_shape == present.shape else each.expand(present.shape)
        self.has_rsample = each.has_rsample
        self.drawn: tuple[Any, Any] = None, None  # a flow knows the density of its own draw, but only unpadded

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        own = self.each(Size(sample_shape))
        self.drawn = self._padded(own), own
        return self.drawn[0]

    def of_steps(self, z: Tensor) -> Tensor:
        return self.each.log_prob(self.drawn[1] if z is self.drawn[0] else z)

    @property
    def mean(self) -> Tensor:
        return mean(self.each).where(self.present[..., None], 0)

    def noise_maps(self) -> tuple[Any, Any]:
        return from_normal(self.each), to_normal(self.each)


class Linked(Steps):
    """Each step depends on those before it. A density takes one pass over all steps, and a draw one for each."""

    def __init__(self, advance: Advance, present: Tensor, zeros: Tensor):
        super().__init__(present, len(zeros))
        self.advance, self.zeros = advance, zeros

    def given(self, z: Tensor) -> Distribution:
        """The distribution of each step, given the earlier ones in `z`."""
        return self.advance(one_step_late(z.expand(torch.broadcast_shapes(z.shape, (*self.present.shape, 1)))), None)[0]

    def of_steps(self, z: Tensor) -> Tensor:
        return self.given(z).log_prob(z)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        start = self.zeros.expand(*sample_shape, *self.batch_shape, 0, -1)
        return self._padded(self._roll(start, lambda _, step: _draw(step)))

    def continued(self, z: Tensor, known: Tensor) -> Tensor:
        shared = min(int(known.sum(-1).min()), z.shape[-2] - 1)
        return self._roll(
            z[..., :shared, :], lambda t, step: z[..., t, None, :].where(known[..., t, None, None], _draw(step))
        )

    def noise_maps(self) -> tuple[Any, Any]:
        if not from_normal(self.advance(self.zeros.expand(*self.batch_shape, 1, -1), None)[0]):
            return None, None

        def push(noise: Tensor) -> Tensor:
            start = self.zeros.expand(*torch.broadcast_shapes(noise.shape[:-2], self.batch_shape), 0, -1)
            return self._roll(start, lambda t, step: from_normal(step)(noise[..., t, None, :]))  # type: ignore[misc]

        return push, lambda z: to_normal(self.given(z))(z)  # type: ignore[misc]

    def _roll(self, start: Tensor, choose: Callable[[int, Distribution], Tensor]) -> Tensor:
        """The first steps, followed by a choice from the distribution of each later one."""
        past, done = F.pad(start, (0, 0, 1, 0)), start.shape[-2]
        state = self.advance(past[..., :-1, :], None)[1] if done else None
        steps, last = [start], past[..., -1:, :]
        for t in range(done, self.event_shape[0]):
            step, state = self.advance(last, state)
            last = choose(t, step)[..., -1:, :]
            steps.append(last)
        return torch.cat(steps, -2)


def one_step_late(z: Tensor) -> Tensor:
    """For each step the latents of the one before, and zeros for the first."""
    return F.pad(z, (0, 0, 1, -1))


def _draw(step: Distribution) -> Tensor:
    return step.rsample() if step.has_rsample else step.sample()
