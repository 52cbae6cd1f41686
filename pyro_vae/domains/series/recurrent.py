"""The prior over time."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import AffineTransform, Distribution

from ...data.ragged import before_the_end
from ...distributions import flows, mean
from ...limits import integer, number, reserve
from ...nets import Net
from ...nets.base import dropped
from ...nets.dense import Linear
from ...nets.steps import LSTM
from ...parts.network import ContextPart, Shape, shifts
from ...registry import register_prior
from ...runtime import uses_bf16

CONTEXT = 48  #: how many numbers about the past a step's flow gets
LIMIT = 8  #: the flow's networks see no larger value, so that one large draw cannot make the next larger still


class State(NamedTuple):
    """What the prior keeps of the steps that it has read."""

    steps: int
    recent: Tensor  #: the latest latents
    memory: Any  #: the LSTM's


@register_prior("recurrent")
class Recurrent(ContextPart):
    """A flow for each step's latents, given the steps before it.

    Each latent is first foreseen by a linear autoregression on its own past, which is hard to beat on few or drifting
    data. What is left over gets a `maf`, whose context an LSTM reads from all earlier latents.

    Args:
        width: The LSTM's width, and that of each transform's hidden layer.
        transforms: The flow's autoregressive transforms.
        lags: How many steps the autoregression looks back.
        dropout: The chance that `fit` drops one of the LSTM's outputs.
        levels: Whether the LSTM reads the latents themselves. By default it reads the autoregression's errors, which
            stay alike when a series drifts to levels that training never saw.
    """

    def __init__(
        self,
        latent: int,
        encoder: Any = None,
        width: int = 64,
        transforms: int = 2,
        lags: int = 16,
        dropout: float = 0.2,
        levels: bool = False,
        context: int = 0,
    ):
        super().__init__(context)
        self.encoder, self.levels = encoder, bool(levels)
        self.memory = Memory(latent + context, width, number("dropout", dropout, zero=True))
        self.lags = Lags(latent, integer("lags", lags, 1, 256))
        self.shifts = shifts(context, (latent,))
        self.flow = flows.autoregressive(latent, transforms, (width,), 8 if latent == 1 else None, context=CONTEXT)

    @staticmethod
    def defaults(shape: Shape) -> dict[str, Any]:
        return {"lags": usual_lags(shape[0])}

    @torch.no_grad()
    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        super().initialize(x, y)
        if self.encoder is not None:
            rows = max(1, 2**24 // (x.shape[1] * self.lags.change[0].numel()))
            x, y = x[:rows], y[:rows] if y is not None and y.shape[1] == self.encoder.context else None
            posterior, present = self.encoder.of_steps(x, y), before_the_end(x.isnan())
            z = mean(posterior)
            self.lags.initialize(z, present, (posterior.sample() - z)[present].square().mean(0))

    def forward(self, past: Tensor, y: Tensor | None = None) -> Distribution:
        return self.advance(past, None, y)[0]

    def advance(self, past: Tensor, state: State | None, y: Tensor | None = None) -> tuple[Distribution, State]:
        """As `forward`, for the steps that follow those of `state`."""
        past, y = past.to(self.lags.change.dtype), self.scaled(y)
        state = state or State(0, past.new_zeros(*past.shape[:-2], self.lags.count, past.shape[-1]), None)
        level = 0 if self.shifts is None else self.shifts(y)  # about which the autoregression works
        recent = torch.cat([state.recent, past - level], -2)
        centre, scale = self.lags(recent, state.steps - 1)  # of the steps in `past`, and of one more
        read = past if self.levels else (past - level - centre[..., :-1, :]) / scale[:-1]
        read = read / (1 + read.square() / 16).sqrt()
        context, memory = self.memory(read if y is None else torch.cat([read, y], -1), state.memory)
        step = flows.with_fast_sampling(self.flow, context, LIMIT)
        step.transform.transforms.insert(0, _Standardise(-(level + centre[..., 1:, :]) / scale[1:], 1 / scale[1:]))
        return step, State(state.steps + past.shape[-2], recent[..., past.shape[-2] :, :], memory)


class _Standardise(AffineTransform):
    """Torch's own would count the batch axes of its parameters among those of a flow's event."""

    def inverse_shape(self, shape: Any) -> Any:
        return shape


def usual_lags(steps: int) -> int:
    """A little over half of a row, so that a row of whole periods has some of those within reach."""
    return min(steps // 2 + 2, 64)


class Memory(Net):
    """Reads the past into the flow's context."""

    def __init__(self, inputs: int, width: int, dropout: float):
        super().__init__((inputs,), (CONTEXT,))
        self.lstm, self.last, self.dropout = LSTM(inputs, width), Linear(width, CONTEXT), dropout

    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:  # type: ignore[override]
        h, state = self.lstm(x.bfloat16() if uses_bf16.get() else x, state)
        return self.last(dropped(h, self.dropout, self)).to(x.dtype), state


class Lags(nn.Module):
    """Foresees each latent by a weighted sum of its last values. The first steps, whose past is short, have their own.

    It starts at the least-squares solution, and moves slowly: neighbouring values are so alike that the steps of Adam
    on their weights add up.
    """

    PACE = 0.05
    fitted: Tensor  #: for each number of earlier steps: each latent's weights, and then an offset and a log-scale

    def __init__(self, latent: int, count: int):
        super().__init__()
        reserve(2 * (count + 1) * latent * (count + 2))
        self.count, self.change = count, nn.Parameter(torch.zeros(count + 1, latent, count + 2))
        self.register_buffer("fitted", torch.zeros_like(self.change))

    @torch.no_grad()
    def initialize(self, z: Tensor, present: Tensor, noise: Tensor) -> None:
        """From rows of latents, which steps of those exist, and the variance that their draws add."""
        count, z = min(self.count, int(present.sum(1).float().median()) - 1), z.double()
        if count < 1:
            return
        mean = z[present].mean(0)
        windows = (z - mean).unfold(1, count + 1, 1)[present[:, count:]].transpose(0, 1)
        eye = torch.eye(count + 1).to(z)
        covariance = windows.mT @ windows / windows.shape[1]
        # Shrinkage that fades as the steps grow many.
        ridge = noise.to(z) + covariance[:, 0, 0] * count / present.sum() + 1e-8
        whitening = torch.linalg.inv(torch.linalg.cholesky(covariance + ridge[:, None, None] * eye))
        for steps in range(self.count + 1):
            order = min(steps, count)
            weights = -whitening[:, order, :order] / whitening[:, order, order, None]
            rest = [mean * (1 - weights.sum(1)), -whitening[:, order, order].log()]
            self.fitted[steps] = torch.cat([F.pad(weights, (self.count - order, 0)), torch.stack(rest, 1)], 1)

    def forward(self, recent: Tensor, first: int) -> tuple[Tensor, Tensor]:
        """The centres and scales of the steps from number `first` on, whose pasts are the windows of `recent`."""
        steps = first + torch.arange(recent.shape[-2] - self.count + 1, device=recent.device)
        table = (self.fitted + self.PACE * self.change)[steps.clamp(0, self.count)]
        return (recent.unfold(-2, self.count, 1) * table[..., :-2]).sum(-1) + table[..., -2], table[..., -1].exp()
