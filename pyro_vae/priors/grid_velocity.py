"""The velocity field of `flow_matching` for latents on a grid."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from zuko.utils import broadcast

from ..nets import Net
from ..nets.dense import Linear
from ..nets.grid import Convolution, Places
from ..parts.network import Shape
from ..runtime import uses_bf16

TIME = 64  #: the width of the vector that tells every block the time and the context

#: From a field's arguments and a span of time: the velocity, and how the log of a volume grows in that span.
type Scorer = Callable[[Tensor, Tensor, Tensor | None, Tensor | None, float], tuple[Tensor, Tensor]]


class GridVelocity(Net):
    """A small U-net. Its divergence has no closed form, and would take a pass for each latent."""

    frequencies: Tensor

    def __init__(self, grid: Shape, width: int, context: int, sketched: bool = False):
        super().__init__(grid, grid)
        self.register_buffer("frequencies", torch.arange(1.0, 17), persistent=False)
        self.embed = nn.Sequential(Linear(32 + context, TIME), nn.SiLU(), Linear(TIME, TIME), nn.SiLU())
        self.first = nn.Sequential(Convolution(grid[0] * (1 + sketched), width), Places(width, grid[1:]))
        self.stage = Stage(width, max(grid[1:]), most=2 * width)
        self.last, self.slope = Convolution(width, grid[0]), Linear(TIME, grid[0])
        for weight in (*self.last.parameters(), *self.slope.parameters()):
            nn.init.zeros_(weight)

    def forward(self, u: Tensor, time: Tensor, y: Tensor | None, sketch: Tensor | None) -> Tensor:  # type: ignore[override]
        features = torch.cat([(time * self.frequencies).cos(), (time * self.frequencies).sin()], -1)
        if y is not None:
            features = torch.cat(broadcast(features, y, ignore=1), -1)
        u, features = broadcast(u, features, ignore=1)
        dtype = torch.bfloat16 if uses_bf16.get() else u.dtype
        told, grid = self.embed(features.reshape(-1, features.shape[-1]).to(dtype)), u.reshape(-1, *self.in_shape)
        seen = grid if sketch is None else torch.cat([grid, sketch.repeat(len(grid) // len(sketch), 1, 1, 1)], 1)
        h = self.stage(self.first(seen.to(dtype)), told)
        return (self.last(h).to(u.dtype) + self.slope(told)[:, :, None, None] * grid).reshape(u.shape)

    def scorer(self) -> Scorer:
        return self._estimate

    def _estimate(
        self, u: Tensor, time: Tensor, y: Tensor | None, sketch: Tensor | None, span: float
    ) -> tuple[Tensor, Tensor]:
        """Hutchinson's estimate, from random signs, less half of its variance or more.

        Noise in a log-density would raise the density's mean by that much, and so an importance-sampled likelihood.
        """
        u = u if y is None else broadcast(u, y, ignore=1)[0]
        signs = (torch.rand_like(u) < 0.5).to(u.dtype) * 2 - 1
        velocity, pull_back = torch.func.vjp(lambda u: self(u, time, y, sketch), u)[:2]
        terms = span * signs * pull_back(signs)[0]
        return velocity, terms.sum(-1) - terms.var(-1) * u.shape[-1]


class Stage(nn.Module):
    """Blocks at one size, around a stage of half that size. The smallest has more blocks instead."""

    def __init__(self, width: int, side: int, most: int):
        super().__init__()
        self.before = nn.ModuleList(TimedBlock(width) for _ in range(1 if side > 4 else 3))
        self.inner = None
        if side > 4:
            wider = min(most, width * 3 // 2)
            self.down, self.up = Convolution(width, wider, 2), Convolution(wider, 4 * width, size=1)
            self.inner, self.after = Stage(wider, (side + 1) // 2, most), TimedBlock(width)

    def forward(self, h: Tensor, told: Tensor) -> Tensor:
        for block in self.before:
            h = block(h, told)
        if self.inner is None:
            return h
        coarse = F.pixel_shuffle(self.up(self.inner(self.down(h), told)), 2)
        return self.after(h + coarse[..., : h.shape[-2], : h.shape[-1]], told)


class TimedBlock(nn.Module):
    """A residual block whose hidden units are scaled and shifted by the time. It starts as the identity."""

    def __init__(self, width: int):
        super().__init__()
        self.look, self.out = Convolution(width, width), Convolution(width, width, size=1)
        self.modulate = Linear(TIME, 2 * width)
        for weight in (self.out.weight, *self.modulate.parameters()):
            nn.init.zeros_(weight)

    def forward(self, h: Tensor, told: Tensor) -> Tensor:
        gain, shift = self.modulate(told)[:, :, None, None].chunk(2, 1)
        normed = F.layer_norm(h.permute(0, 2, 3, 1), (self.look.in_channels,)).permute(0, 3, 1, 2)
        return h + self.out(F.silu(self.look(normed) * (1 + gain) + shift))
