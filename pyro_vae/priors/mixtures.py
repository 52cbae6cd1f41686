"""Priors that are mixtures: of free Gaussians, or of the encoder's own posteriors."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Size, Tensor, nn
from torch.distributions import Distribution

from ..distributions import bound
from ..limits import integer, reserve
from ..parts.scaling import Scaler
from ..registry import BuiltIn, register_prior


class MixtureOf(Distribution):
    """A mixture of the batch of distributions `components`, with the weights softmax(`logits`)."""

    arg_constraints: dict = {}  # noqa: RUF012

    def __init__(self, components: Distribution, logits: Tensor):
        super().__init__(event_shape=components.event_shape, validate_args=False)
        self.components, self.logits = components, logits

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.components.log_prob(value.unsqueeze(-2)) + self.logits.log_softmax(0)).logsumexp(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        # Each component makes only as many draws as the most chosen one needs.
        shape = Size(sample_shape)
        if not shape.numel():
            return self.logits.new_empty(*shape, *self.event_shape)
        chosen = torch.multinomial(self.logits.softmax(0), shape.numel(), replacement=True)
        ranked, order = chosen.sort(stable=True)
        turn = torch.arange(len(chosen), device=chosen.device) - torch.searchsorted(ranked, ranked)
        draws = self.components.sample(Size([int(turn.max()) + 1]))
        return draws[turn, ranked][order.argsort()].reshape(*shape, *self.event_shape)


@register_prior("mixture")
class Mixture(BuiltIn):
    """Gaussians with learned weights, means and diagonal scales.

    Args:
        components: The number of Gaussians.
    """

    capturable = True

    def __init__(self, latent: int, components: int = 32):
        super().__init__()
        reserve(integer("components", components) * latent)
        self.logits = nn.Parameter(torch.zeros(components))
        self.loc = nn.Parameter(torch.randn(components, latent) / math.sqrt(latent))
        self.log_scale = nn.Parameter(torch.zeros(components, latent))

    def forward(self) -> Distribution:
        return MixtureOf(dist.Normal(self.loc, bound(self.log_scale, 8).exp()).to_event(1), self.logits)


@register_prior("vamp")
class Vamp(BuiltIn):
    """The mean of the encoder's posteriors at learned pseudo-inputs (Tomczak and Welling, 2018).

    The pseudo-inputs start as training rows, and stay within the range of the data.

    Args:
        components: The number of pseudo-inputs.
    """

    capturable = True
    float64 = True

    def __init__(self, latent: int, shape: tuple[int, ...], encoder: Any, components: int = 128):
        super().__init__()
        reserve(integer("components", components) * (math.prod(shape) + encoder.context))
        self.encoder = encoder
        self.inputs = PseudoInputs(components, shape)
        self.contexts = PseudoInputs(components, (encoder.context,)) if encoder.context else None

    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        components = len(self.inputs.values)
        rows = torch.randperm(max(len(x), components))[:components] % len(x)
        self.inputs.initialize(x, rows)
        if self.contexts is not None and y is not None:
            self.contexts.initialize(y, rows)

    def forward(self) -> Distribution:
        posteriors = self.encoder(self.inputs(), None if self.contexts is None else self.contexts())
        return MixtureOf(posteriors, self.inputs.values.new_zeros(len(self.inputs.values)))


class PseudoInputs(BuiltIn):
    """Learned rows, kept in scaled units so that one learning rate suits every column."""

    capturable = True
    low: Tensor
    high: Tensor

    def __init__(self, count: int, shape: tuple[int, ...]):
        super().__init__()
        self.scaler = Scaler(shape)
        self.values = nn.Parameter(torch.rand(count, *shape))
        self.register_buffer("low", torch.zeros(shape))
        self.register_buffer("high", torch.ones(shape))

    @torch.no_grad()
    def initialize(self, x: Tensor, rows: Tensor) -> None:
        self.scaler.initialize(x)
        u = self.scaler(x).nan_to_num(0)
        self.values.copy_(u[rows])
        self.low.copy_(u.amin(0))
        self.high.copy_(u.amax(0))

    def forward(self) -> Tensor:
        # The gradient passes straight through the clamp, or a pixel that touched 0 would stay there.
        held = self.values.detach()
        return self.scaler.restore(held.clamp(self.low, self.high) + (self.values - held))
