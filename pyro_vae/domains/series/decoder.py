"""The decoder for series."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from torch import Size, Tensor, nn
from torch.distributions import constraints

from ...decoders.base import smoothed_mean
from ...decoders.gaussian import ScaledNormal
from ...distributions import bound, likelihoods
from ...limits import number
from ...nets import ResMLP
from ...nets.steps import CLOCK, clock
from ...parts.network import NetworkPart, Shape
from ...parts.scaling import Scaler
from ...registry import register_decoder
from ..counts.likelihoods import NegativeBinomial
from .channels import CONTINUOUS, positions_of

GROUPS = {"normal": CONTINUOUS, "binary": ("binary",), "count": ("count",)}  #: the kinds that share a distribution


@register_decoder("series")
class Series(NetworkPart):
    """Channels that are independent given z: normal in their own units, Bernoulli, or negative binomial.

    Each step is decoded from its own z or, if a row has only one, from that and the step's place.

    Args:
        width: The width of its `resmlp`.
        blocks: That network's blocks.
        dropout: The chance that `fit` drops a unit inside a block.
        floor: The smallest scale of a real channel, as a fraction of its spread.
    """

    decodes_steps = True
    baseline: Tensor
    constant: Tensor

    def __init__(
        self,
        latent: int,
        shape: Shape,
        kinds: Sequence[str] = (),
        never_negative: Sequence[bool] = (),
        context: int = 0,
        stepwise: bool = False,
        width: int = 64,
        blocks: int = 1,
        dropout: float = 0.0,
        floor: float = 0.01,
    ):
        if not kinds:
            raise ValueError("the series decoder needs to know its channels: use VAE.from_data(data, domain='series')")
        net = partial(ResMLP, width=width, blocks=blocks, dropout=dropout)
        super().__init__(net, (latent + CLOCK * (not stepwise),), (2, len(kinds)), context)
        self.stepwise, self.floor, self.steps = stepwise, number("floor", floor), shape[0]
        self.groups = {group: found for group, own in GROUPS.items() if (found := positions_of(kinds, own))}
        real = positions_of(kinds, CONTINUOUS)
        self.scaler, self.log_spread = Scaler((len(real),)), nn.Parameter(torch.zeros(len(kinds)))
        self.register_buffer("baseline", torch.zeros(len(kinds)))
        self.register_buffer("constant", torch.zeros(len(real), dtype=torch.bool))
        fixed = {
            "is_whole": [kinds[k] == "integer" for k in real],
            "least": [0.0 if never_negative[k] else -math.inf for k in real],
            "order": torch.tensor([k for group in self.groups.values() for k in group]).argsort(),
        }
        for name, values in fixed.items():
            self.register_buffer(name, torch.as_tensor(values), persistent=False)
        # With enough latents, each channel starts as one of them, as it does in the encoder.
        self.copies = stepwise and latent >= len(kinds)
        if self.copies:
            for weight in list(self.net.parameters())[-2:]:
                nn.init.zeros_(weight)

    def training_defaults(self, rows: int) -> dict[str, Any]:
        batch_size = max(8, min(64, rows // 32, 2048 // self.steps))
        schedule: dict[str, float]
        if self.copies:  # it starts as a good linear model, which uses all its latents
            schedule = {"steps": min(3000, 300 + 60 * rows // batch_size), "warmup": 0}
        else:
            schedule = {"steps": min(12_000, max(2000, rows * self.steps // 2)), "warmup": 300 * batch_size / rows}
        return {"batch_size": batch_size, "lr": 0.005, "weight_decay": 0.3, **schedule}

    @torch.no_grad()
    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        super().initialize(x, y)
        steps = x.flatten(0, 1)
        for group, positions in self.groups.items():
            if group == "normal":
                self.constant.copy_(self.scaler.initialize(steps[:, positions], constant_scale=1e-3))
            else:
                mean = smoothed_mean(steps[:, positions]).to(self.baseline)
                self.baseline[positions] = mean.logit() if group == "binary" else mean.log()

    def misfits(self, x: Tensor) -> list[int]:
        if not (real := self.groups.get("normal")):
            return []
        return [real[k] for k in self.scaler.misfits(x.flatten(0, 1)[:, real], strict=self.constant)]

    def forward(self, z: Tensor, y: Tensor | None = None) -> Any:
        z = z.to(self.baseline.dtype)
        centre, spread = self.run(z if self.stepwise else torch.cat([z, clock(z)], -1), y).unbind(-2)
        centre = centre + z[..., : centre.shape[-1]] if self.copies else centre
        # Adam moves a weight by about its rate in each step, which would be too slow for the noise.
        return Channels(self, centre + self.baseline, bound(spread, 8) + 4 * self.log_spread).to_event(2)

    def distribution(self, group: str, centre: Tensor, spread: Tensor) -> Any:
        """That of one group of channels."""
        if group == "binary":
            return likelihoods.Bernoulli(logits=centre)
        if group == "count":
            log_shape = bound(2 - spread, 12)
            return NegativeBinomial(log_shape.exp(), logits=bound(centre, 60) - log_shape)
        floor = (self.scaler.step / math.sqrt(12)).clamp(min=self.floor)
        scale = (floor + (spread - 3 * self.copies).exp()).masked_fill(self.constant, 1 / math.sqrt(12))
        return ScaledNormal(centre.masked_fill(self.constant, 0), scale, self.scaler, self.constant)

    def tidied(self, real: Tensor) -> Tensor:
        """Draws of the real channels: rounded if the data was whole, and not below zero if it stopped there."""
        is_whole, least = (self.get_buffer(name).to(real.device) for name in ("is_whole", "least"))
        return real.round().where(is_whole.bool(), real).maximum(least)


class Channels(dist.TorchDistribution):
    """The single cells of `Series`, whose last axis has channels of any kinds."""

    arg_constraints: dict = {}  # noqa: RUF012

    def __init__(self, decoder: Series, centre: Tensor, spread: Tensor):
        super().__init__(centre.shape, validate_args=False)
        self.decoder, self.centre, self.spread = decoder, centre, spread

    @property
    def support(self) -> constraints.Constraint:
        groups = self.decoder.groups
        if "normal" in groups:
            return constraints.real
        return constraints.nonnegative_integer if "count" in groups else constraints.boolean

    def expand(self, batch_shape: Any, _instance: Any = None) -> Channels:  # type: ignore[override]
        return Channels(self.decoder, self.centre.expand(batch_shape), self.spread)

    def _by_group(self, compute: Any, *values: Tensor) -> Tensor:
        """`compute` of each group's name, distribution and part of the values, joined in the channels' order."""
        groups, pieces = self.decoder.groups, []
        for group, positions in groups.items():
            centre, spread, *own = (
                v[..., positions] if len(groups) > 1 else v for v in (self.centre, self.spread, *values)
            )
            pieces.append(compute(group, self.decoder.distribution(group, centre, spread), *own))
        return torch.cat(pieces, -1)[..., self.decoder.get_buffer("order")] if len(groups) > 1 else pieces[0]

    def log_prob(self, value: Tensor) -> Tensor:
        return self._by_group(lambda _, group, own: group.log_prob(own), value)

    @property
    def mean(self) -> Tensor:
        least = self.decoder.get_buffer("least")
        return self._by_group(lambda name, group: group.mean.maximum(least) if name == "normal" else group.mean)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        def draw(name: str, group: Any) -> Tensor:
            values = group.sample(Size(sample_shape))
            return self.decoder.tidied(values) if name == "normal" else values

        return self._by_group(draw)
