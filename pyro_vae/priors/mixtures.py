"""Priors that are mixtures: of free Gaussians, or of the encoder's own posteriors."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..distributions import bound
from ..distributions.mixtures import CoupledNormals, MixtureOf
from ..limits import integer, reserve
from ..parts.network import ContextPart, shifts
from ..parts.scaling import Scaler
from ..registry import register_prior


@register_prior("mixture")
class Mixture(ContextPart):
    """Gaussians with learned weights, means and covariances. Conditioned, all but the correlations depend on `y`.

    Args:
        components: The number of Gaussians.
        covariance: `"full"` or `"diagonal"`. By default full, unless a row has 32 cells or fewer, that would
            take over two million weights, or the weights that are loaded are diagonal.
    """

    def __init__(self, latent: int, components: int = 32, covariance: str | None = None, context: int = 0):
        super().__init__(context)
        if covariance not in (None, "full", "diagonal"):
            raise ValueError(f"covariance must be 'full' or 'diagonal', not {covariance!r}")
        self.covariance = covariance
        full = covariance == "full" or (covariance is None and integer("components", components) * latent**2 <= 2**21)
        # The default's are not counted, or a file that holds only diagonal ones would seem too small for its model.
        reserve(integer("components", components) * latent * (latent if covariance == "full" else 1))
        self.logits = nn.Parameter(torch.zeros(components))
        self.loc = nn.Parameter(torch.randn(components, latent) / math.sqrt(latent))
        self.log_scale = nn.Parameter(torch.zeros(components, latent))
        self.coupling = nn.Parameter(torch.zeros(components, latent, latent)) if full else None
        self.shifts = shifts(context, (components, 1 + 2 * latent))

    @staticmethod
    def defaults(shape: tuple[int, ...]) -> dict[str, Any]:
        # Narrow tables seldom have many rows, and on a few hundred full covariances lose nats.
        return {"covariance": "diagonal"} if math.prod(shape) <= 32 else {}

    def forward(self, y: Tensor | None = None) -> Distribution:
        y = self.scaled(y)
        logits, loc, log_scale = self.logits, self.loc, self.log_scale
        if self.shifts is not None:
            moves = self.shifts(y).split([1, loc.shape[1], loc.shape[1]], -1)
            logits, loc, log_scale = logits + moves[0].squeeze(-1), loc + moves[1], log_scale + moves[2]
        scale = bound(log_scale, 8).exp()
        if self.coupling is None:
            return MixtureOf(dist.Normal(loc, scale).to_event(1), logits)
        return MixtureOf(CoupledNormals(loc, scale, self.coupling), logits)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        if self.covariance is None and prefix + "loc" in state and prefix + "coupling" not in state:
            self.coupling = None  # format 1 had only diagonal ones
        super()._load_from_state_dict(state, prefix, *arguments)


@register_prior("vamp")
class Vamp(nn.Module):
    """The mean of the encoder's posteriors at learned pseudo-inputs (Tomczak and Welling, 2018).

    The pseudo-inputs start as training rows, and stay within the range of the data. Conditioned, each keeps its
    row's `y`, and counts the more the nearer that is to the one asked for.

    Args:
        components: The number of pseudo-inputs. Conditioned, it is 256 by default, and at least the width of `y`.
    """

    float64 = True
    anchors: Tensor  #: each pseudo-input's y, in scaled units

    def __init__(self, latent: int, shape: tuple[int, ...], encoder: Any, components: int = 128, context: int = 0):
        super().__init__()
        components, width = max(integer("components", components), context), context or encoder.context
        reserve(components * (math.prod(shape) + width))
        self.encoder = encoder
        self.inputs = PseudoInputs(components, shape)
        self.contexts = PseudoInputs(components, (width,)) if width else None
        self.log_precision = nn.Parameter(torch.zeros(())) if context else None
        # Learned, these would leave each label with only a handful of the pseudo-inputs.
        self.register_buffer("anchors", torch.zeros(components, context) if context else None)

    @staticmethod
    def defaults(shape: tuple[int, ...], context: int = 0) -> dict[str, Any]:
        return {"components": 256} if context else {}  # the labels share them, and a dozen do not outline a digit

    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        components = len(self.inputs.values)
        rows = torch.randperm(max(len(x), components)) % len(x)
        if self.log_precision is not None and y is not None:  # the values of y take turns, so that a rare one has some
            kinds, order = y.cpu()[rows].unique(dim=0, return_inverse=True)[1].sort(stable=True)
            turns = torch.arange(len(rows)) - torch.searchsorted(kinds, kinds)
            rows = rows[turns[order.argsort()].argsort(stable=True)]
        self.inputs.initialize(x, rows[:components])
        if self.contexts is not None and y is not None:
            self.contexts.initialize(y, rows[:components])
            if self.anchors is not None:
                self.anchors.copy_(self.contexts.values.detach())
            if self.log_precision is not None:
                nn.init.zeros_(self.log_precision)

    def forward(self, y: Tensor | None = None) -> Distribution:
        posteriors = self.encoder(self.inputs(), self.contexts() if self.contexts and self.encoder.context else None)
        if (y is None) != (self.log_precision is None):
            raise ValueError("the prior takes y if, and only if, it is conditioned: use a verb such as generate")
        if y is None or self.contexts is None or self.log_precision is None:
            return MixtureOf(posteriors, self.inputs.values.new_zeros(len(self.inputs.values)))
        # Minus half the squared distance, less the term that all components share.
        nearness = self.contexts.scaler(y) @ self.anchors.T - self.anchors.square().sum(-1) / 2
        return MixtureOf(posteriors, nearness * self.log_precision.exp())


class PseudoInputs(nn.Module):
    """Learned rows, kept in scaled units so that one learning rate suits every column."""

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
