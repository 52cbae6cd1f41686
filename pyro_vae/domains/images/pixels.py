"""The decoder for 8-bit images."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Size, Tensor
from torch.distributions import constraints

from ...distributions import Incomplete, bound
from ...distributions.likelihoods import log_logistic_mass
from ...nets import ResMLP
from ...parts.network import NetFactory, NetworkPart, Shape
from ...registry import register_decoder

WHITE = 255
UNIT = 64  #: how many levels the network's output of one is worth


@register_decoder("pixels")
class Pixels(NetworkPart):
    """Integers from 0 to 255, each a logistic that is rounded (Salimans and others, 2017).

    The first and the last level take all the mass beyond them.

    Args:
        linked: In a colour image, a channel's centre moves with the errors of the pixel's earlier channels. That saves
            bits, but a few latents are then spent on hue and not on shapes.
    """

    baseline: Tensor
    slopes: Tensor

    def __init__(
        self,
        latent: int,
        shape: Shape,
        net: NetFactory = ResMLP,
        context: int = 0,
        grid: Shape = (),
        linked: bool = True,
    ):
        self.channels = channels = shape[0] if len(shape) == 3 and shape[0] <= 4 else 1
        image = (1, *shape) if len(shape) == 2 else shape
        # An error is mostly one of brightness, so a channel starts by following the mean of the earlier ones.
        slopes = torch.tensor([0.9 / k for k in range(channels) for _ in range(k) if linked])
        self.outputs = 2 * channels + len(slopes)  # a centre and a scale for each channel, and a slope for each pair
        super().__init__(net, (latent,), (self.outputs * image[0] // channels, *image[1:]), context)
        self.shape, self.axes, self.on_grid = shape, len(image), bool(grid)
        self.register_buffer("slopes", slopes[:, None], persistent=False)
        self.register_buffer("baseline", torch.full((channels, 1), WHITE / 2))

    def training_defaults(self, rows: int) -> dict[str, Any]:
        """On a grid: small batches, and no warm-up, since the networks start as a codec that uses its latents."""
        if not self.on_grid:
            return {}
        steps, few = min(12_000, 600 + 2 * rows), rows < 500
        rates = {"lr": 0.006 if few else 0.003, "weight_decay": max(0.1, 600 / steps), "warmup": 0}
        return {"steps": steps, "batch_size": 16 if few else 32, "patience": 1000, **rates}

    @torch.no_grad()
    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        super().initialize(x, y)
        self.baseline.copy_(x.reshape(len(x), self.channels, -1).nanmean((0, 2)).nan_to_num(WHITE / 2)[:, None])

    def forward(self, z: Tensor, y: Tensor | None = None) -> Any:
        h, channels = self.run(z, y), self.channels
        h = h.reshape(*h.shape[: -self.axes], self.outputs, -1)
        loc, log_scale, slopes = h.split([channels, channels, self.outputs - 2 * channels], -2)
        return Logistics(
            self.baseline + UNIT * loc,
            bound(log_scale + (0 if self.on_grid else 1.5), 4.5) + 1,
            slopes + self.slopes,
            self.shape,
        )


class Logistics(Incomplete, dist.TorchDistribution):
    """The images of `Pixels`. Each tensor ends in an axis of channels, or their pairs, and one of pixels."""

    arg_constraints: dict = {}  # noqa: RUF012

    def __init__(self, loc: Tensor, log_scale: Tensor, slopes: Tensor, shape: Shape, left_out: Tensor | None = None):
        self.loc, self.log_scale, self.slopes, self.left_out = loc, log_scale, slopes, left_out
        super().__init__(loc.shape[:-2], Size(shape), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.integer_interval(0, WHITE), len(self.event_shape))

    def expand(self, batch_shape: Any, _instance: Any = None) -> Logistics:  # type: ignore[override]
        return Logistics(
            self.loc.expand(*batch_shape, -1, -1), self.log_scale, self.slopes, self.event_shape, self.left_out
        )

    def given_holes(self, holes: Tensor, left_out: Tensor | None) -> Logistics:
        return Logistics(
            self.loc, self.log_scale, self.slopes, self.event_shape, holes if left_out is None else holes | left_out
        )

    def surprise(self, x: Tensor) -> Tensor:
        absent = None if self.left_out is None else self._by_channel(self.left_out)
        x = self._by_channel(x.to(self.loc.dtype))
        errors = x - self.loc if absent is None else (x.nan_to_num(0) - self.loc) * ~absent
        own = errors.unbind(-2)
        start = torch.stack([error - self._shift(own[:k]) for k, error in enumerate(own)], -2) - 0.5
        # The end levels reach so far that no mass lies beyond.
        below, above = 1e5 * (x < 0.5), 1e5 * (x > WHITE - 0.5)
        sharpness = (-self.log_scale).exp()
        found = -log_logistic_mass(
            (start - below) * sharpness, (start + 1 + above) * sharpness, (1 + below + above) * sharpness
        )
        return self._as_image(found if absent is None else found * ~absent)

    def log_prob(self, value: Tensor) -> Tensor:
        return -self.surprise(value).flatten(-len(self.event_shape)).sum(-1)

    @property
    def mean(self) -> Tensor:
        """Each level's centre, held to the range. Away from black and white that is its mean."""
        return self._as_image(self.loc.clamp(0, WHITE))

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        loc = self.loc.expand(*sample_shape, *self.loc.shape)
        noise = self.log_scale.exp() * torch.rand_like(loc).logit(1e-7)
        levels: list[Tensor] = []
        for centre, spread in zip(loc.unbind(-2), noise.unbind(-2), strict=True):
            errors = [level - earlier for level, earlier in zip(levels, loc.unbind(-2), strict=False)]
            levels.append((centre + self._shift(errors) + spread).round().clamp(0, WHITE))
        return self._as_image(torch.stack(levels, -2))

    def _shift(self, errors: Any) -> Any:
        """How far the errors of a pixel's first channels move its next."""
        first = len(errors) * (len(errors) - 1) // 2
        return sum(
            slope * error
            for slope, error in zip(self.slopes.unbind(-2)[first:] if errors else (), errors, strict=False)
        )

    def _by_channel(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[: -len(self.event_shape)], *self.loc.shape[-2:])

    def _as_image(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-2], *self.event_shape)
