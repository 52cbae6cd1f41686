"""The decoder that keeps a row's total out of z."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ...distributions import bound
from ...limits import reserve
from ...nets import ResMLP
from ...parts.network import NetFactory, Shape, shifts
from ...registry import register_decoder
from . import overlap
from .distribution import CountRows, Totals
from .poisson import NegativeBinomial


@register_decoder("counts")
class Counts(NegativeBinomial):
    """Overdispersed counts, in which z explains a row's proportions and not its total.

    The total has a distribution of its own, which depends only on `y`. A built-in encoder sees only proportions.
    """

    proportions = True
    conditions_prior = False  # y is a batch, and the batches are to share their embeddings
    COMPONENTS = 4
    total_start: Tensor
    apart: Tensor  #: which of the batches share no kind of cell

    def __init__(self, latent: int, shape: Shape, net: NetFactory = ResMLP, context: int = 0):
        super().__init__(latent, shape, net, context)
        # For each component of the total's distribution: a logit, a centre and a log-scale.
        self.total = nn.Parameter(torch.zeros(3, self.COMPONENTS))
        self.register_buffer("total_start", torch.tensor([[0.0], [4.0], [-1.0]]).repeat(1, self.COMPONENTS))
        self.total_shifts = shifts(context, (3, self.COMPONENTS))
        # What y does to each column in all rows alike. Known from the start, it never has to be carried by z.
        reserve(context * math.prod(shape))
        self.effects = nn.Parameter(torch.zeros(context, math.prod(shape))) if context else None
        self.register_buffer("apart", torch.zeros(context, context, dtype=torch.bool) if 0 < context <= 256 else None)

    def training_defaults(self, rows: int) -> dict[str, Any]:
        steps = min(20_000, 350 + rows // 5)
        rates = {"lr": 0.005, "weight_decay": max(0.1, 600 / steps), "warmup": 1}
        return {"steps": steps, "batch_size": 64 if rows < 10_000 else 128, **rates}

    @torch.no_grad()
    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        super().initialize(x, y)
        x = x.flatten(1).to(self.baseline)
        logs = (x.sum(1) + 0.5).log()
        self.total_start[1] = logs.quantile((torch.arange(self.COMPONENTS).to(logs) + 0.5) / self.COMPONENTS)
        self.total_start[2] = (0.25 * logs.std(correction=0) + 0.02).log()
        if self.apart is not None and y is not None:
            self.apart.copy_(overlap.apart(x.cpu().float(), y[:, : len(self.apart)].cpu()))
        if self.effects is not None and y is not None and (u := self.scaled(y)) is not None:
            # Regress the proportions on y, and then the logs of that fit. For labels this gives each class's own.
            shares, u = x / x.sum(1, keepdim=True).clamp(min=1), u - u.mean(0)
            solve = torch.linalg.pinv(u, rtol=1e-3)
            fitted = (shares.mean(0) + u @ (solve @ shares)).clamp(min=0)
            self.effects.copy_(solve @ (fitted + len(self.effects) / (1 + x.sum())).log())

    def shifted(self) -> dict[str, Shape]:
        return super().shifted() | {"total": (3, self.COMPONENTS)}

    def unfounded(self, y: Tensor, new_y: Tensor) -> Tensor:
        """The rows whose own batch shares no kind of cell with the new one."""
        if self.apart is None:
            return torch.zeros(len(y), dtype=torch.bool)
        old, new = (value[:, : len(self.apart)] == 1 for value in (y, new_y))
        return ((old & ~new).float() @ self.apart.float() * (new & ~old)).any(1)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        if self.apart is not None:  # format 2 did not look
            state.setdefault(prefix + "apart", torch.zeros_like(self.apart))
        super()._load_from_state_dict(state, prefix, *arguments)

    def forward(self, z: Tensor, y: Tensor | None = None) -> Distribution:
        logs = self.log_mean(self.run(z, y).reshape(*z.shape[:-1], *self.shape))
        moves: Tensor = self.total
        logs = logs.flatten(-len(self.shape))
        if self.effects is not None and self.total_shifts is not None and (u := self.scaled(y)) is not None:
            logs, moves = logs + u @ self.effects, self.added("total", moves + self.total_shifts(u), y)
        logits, loc, log_scale = (self.total_start + bound(moves, 8)).unbind(-2)
        totals = Totals(logits, loc, bound(log_scale, 12).exp())
        return CountRows(logs.softmax(-1), self.log_dispersion().exp().flatten(), totals, self.shape)
