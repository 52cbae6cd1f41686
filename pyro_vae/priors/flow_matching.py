"""A continuous flow that is trained by flow matching."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Distribution, Transform, constraints
from zuko.distributions import DiagNormal, NormalizingFlow
from zuko.utils import broadcast

from ..distributions import bound
from ..limits import integer
from ..nets import Net
from ..nets.dense import Linear
from ..parts.network import ContextPart, Shape
from ..registry import register_prior
from ..runtime import uses_bf16
from .grid_velocity import GridVelocity, Scorer
from .outline import Outline, OutlineFirst

END = math.pi / 2  #: the time at which the noise has become the latents
SMALL_GRID = 128  #: a grid with no more latents than this is treated as a vector


@register_prior("flow_matching")
class FlowMatching(ContextPart):
    """Noise carried along a learned velocity field (Lipman and others, 2023; Albergo and Vanden-Eijnden, 2023).

    The field learns to predict the motion of u(t) = cos(t)·noise + sin(t)·z. For normal z it is zero, which is
    where it starts. Draws and densities come from its ODE, with the exact divergence. On a grid of more than 128
    latents the field is a U-net, and the density is a random estimate that errs low. An outline has a `maf`, and
    gives a sketch of the grid, which the field sees and corrects.

    Args:
        width: The width of the field's two hidden layers, or the channels of the U-net's finest stage.
        steps: The Runge-Kutta steps of the ODE, each with four passes through the field.
        draws: The pairs of a time and a noise on which the loss scores each row.
    """

    def __init__(
        self,
        latent: int,
        width: int = 512,
        steps: int = 8,
        draws: int = 2,
        context: int = 0,
        grid: Shape = (),
        outline: int = 0,
    ):
        super().__init__(context)
        self.steps, self.draws = integer("steps", steps, 1, 1000), integer("draws", draws, 1, 1000)
        self.outline = Outline(outline, grid, context, min(256, 4 * width), 0.1) if outline else None
        latent -= outline
        self.field: Velocity | GridVelocity
        if math.prod(grid) > SMALL_GRID:
            self.field = GridVelocity(grid, integer("width", width), context, bool(outline))
        else:
            self.field = Velocity(latent, integer("width", width), context)
        # The field works on standardised latents, since an encoder that was trained already may use any scale.
        self.loc, self.log_scale = nn.Parameter(torch.zeros(latent)), nn.Parameter(torch.zeros(latent))

    @staticmethod
    def defaults(shape: Shape, grid: Shape) -> dict[str, Any]:
        if math.prod(grid) > SMALL_GRID:
            return {"width": 96, "draws": 1}
        return {"width": 128} if math.prod(shape) <= 256 else {}

    @property
    def estimates_density(self) -> bool:
        return isinstance(self.field, GridVelocity)

    def training_defaults(self, rows: int) -> dict[str, Any]:
        if isinstance(self.field, Velocity):
            return {}
        return {"batch_size": 64, "steps": min(22_000, 300 + rows), "lr": 0.005}

    def forward(self, y: Tensor | None = None) -> Distribution:
        y = self.scaled(y)
        size = len(self.loc) + (self.outline.size if self.outline else 0)
        zeros = self.loc.new_zeros(*(() if y is None else y.shape[:-1]), size)
        transform = OutlineFirst(self.outline, y, partial(_ToNoise, self)) if self.outline else _ToNoise(self, None, y)
        return NormalizingFlow(transform, DiagNormal(zeros, zeros + 1))

    def loss(self, z: Tensor, y: Tensor | None = None) -> Tensor:
        """Half the squared error of the field, for each row, and minus the log-density of any outline."""
        log_scale, y, sketch, surprise = bound(self.log_scale, 8), self.scaled(y), None, 0
        if self.outline:
            z, outline = z.split([self.outline.cells, self.outline.size], -1)
            sketch, surprise = self.outline.sketch(outline, y), -self.outline.flow(y).log_prob(outline)
            z, sketch = z - sketch.flatten(1), sketch.detach()
        u = (z - self.loc) / log_scale.exp()
        misfit = (u.square() / 2 + log_scale).sum(-1)  # of the normal that standardises; it adds only its gradient
        u = u.detach().expand(self.draws, *u.shape)
        # Late times are drawn more often, since there is most to learn where the noise is low.
        time, noise = END * torch.rand_like(u[..., :1]).sqrt(), torch.randn_like(u)
        velocity = self.field(time.cos() * noise + time.sin() * u, time, y, sketch)
        error = velocity - (time.cos() * u - time.sin() * noise)
        return error.square().sum(-1).mean(0) / 2 + (misfit - misfit.detach()) + surprise


class Velocity(Net):
    """Two hidden layers, each scaled and shifted by the time and the context.

    With no more than two, the divergence has a closed form that costs one more product. Any deeper network would
    take a pass for each latent, or an estimate whose noise biases the importance-sampled likelihood upwards.
    """

    frequencies: Tensor

    def __init__(self, latent: int, width: int, context: int):
        super().__init__((latent,), (latent,))
        self.register_buffer("frequencies", torch.arange(1.0, 9), persistent=False)
        self.embed, self.modulate = Linear(16 + context, 32), Linear(32, 4 * width + latent)
        self.first, self.second, self.last = Linear(latent, width), Linear(width, width), Linear(width, latent)
        self.sizes = [width] * 4 + [latent]
        for weight in (*self.modulate.parameters(), *self.last.parameters()):
            nn.init.zeros_(weight)

    def forward(self, u: Tensor, time: Tensor, y: Tensor | None, sketch: Tensor | None) -> Tensor:  # type: ignore[override]
        """So small a grid does without seeing its sketch."""
        return self._run(u, time, y, None)[0]

    def scorer(self) -> Scorer:
        # For each pair of hidden units, the sum of the weights' products on the paths from a latent to itself.
        paths = self.second.weight * (self.first.weight @ self.last.weight).T

        def score(
            u: Tensor, time: Tensor, y: Tensor | None, sketch: Tensor | None, span: float
        ) -> tuple[Tensor, Tensor]:
            velocity, divergence = self._run(u, time, y, paths)
            return velocity, span * divergence

        return score

    def _run(self, u: Tensor, time: Tensor, y: Tensor | None, paths: Tensor | None) -> tuple[Tensor, Any]:
        """The velocity and, given `paths`, its divergence."""
        features = torch.cat([(time * self.frequencies).cos(), (time * self.frequencies).sin()], -1)
        if y is not None:
            features = torch.cat(broadcast(features, y, ignore=1), -1)
        dtype = torch.bfloat16 if uses_bf16.get() else u.dtype
        gain1, shift1, gain2, shift2, slope = self.modulate(F.silu(self.embed(features.to(dtype)))).split(
            self.sizes, -1
        )
        gain1, gain2 = gain1 + 1, gain2 + 1
        input1 = torch.addcmul(shift1, gain1, self.first(u.to(dtype)))
        input2 = torch.addcmul(shift2, gain2, self.second(F.silu(input1)))
        velocity = self.last(F.silu(input2)).to(u.dtype) + slope * u
        if paths is None:
            return velocity, None
        through = F.linear(_silu_slope(gain1, input1).to(u.dtype), paths) * _silu_slope(gain2, input2)
        return velocity, through.sum(-1) + slope.sum(-1)


def _silu_slope(gain: Tensor, x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return gain * sigmoid * torch.addcmul(x + 1, x, sigmoid, value=-1)


class _ToNoise(Transform):
    """Follows the field backwards, from latents to noise."""

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, prior: FlowMatching, sketch: Tensor | None, y: Tensor | None):
        super().__init__()
        self.sketch, self.loc = sketch, prior.loc if sketch is None else prior.loc + sketch.flatten(1)
        self.prior, self.y, self.log_scale = prior, y, bound(prior.log_scale, 8)

    def _call(self, z: Tensor) -> Tensor:
        return self._integrate((z - self.loc) / self.log_scale.exp(), END, 0)[0]

    def _inverse(self, noise: Tensor) -> Tensor:
        return self.loc + self.log_scale.exp() * self._integrate(noise, 0, END)[0]

    def call_and_ladj(self, z: Tensor) -> tuple[Tensor, Tensor]:
        noise, change = self._integrate((z - self.loc) / self.log_scale.exp(), END, 0, self.prior.field.scorer())
        return noise, change - self.log_scale.sum()

    def log_abs_det_jacobian(self, z: Tensor, noise: Tensor) -> Tensor:
        return self.call_and_ladj(z)[1]

    def _integrate(self, u: Tensor, start: float, stop: float, score: Scorer | None = None) -> tuple[Tensor, Any]:
        """The classical Runge-Kutta method, for the point and, given `score`, for the log of its volume."""
        size, log_volume = (stop - start) / self.prior.steps, u.new_zeros(())
        for step in range(self.prior.steps):
            velocity, moved = torch.zeros_like(u), u
            for ahead, weight in ((0, 1 / 6), (0.5, 1 / 3), (0.5, 1 / 3), (1, 1 / 6)):
                time = u.new_full((1,), start + (step + ahead) * size)
                where = u + ahead * size * velocity, time, self.y, self.sketch
                velocity, growth = score(*where, weight * size) if score else (self.prior.field(*where), 0)
                moved, log_volume = moved + weight * size * velocity, log_volume + growth
            u = moved
        return u, log_volume
