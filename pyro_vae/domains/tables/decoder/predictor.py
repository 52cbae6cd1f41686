"""From what a column sees to its distribution."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ....runtime import uses_bf16
from .chain import Chain
from .facts import EVERY, Cells, Columns
from .forecast import NEVER, Forecast, sizes
from .measuring import SPIKES
from .rules import Order, Rules
from .ties import TIES

EXACT = math.log(150)  #: the log-odds from which a tie counts as a rule without exceptions


class Predictor(nn.Module):
    """Joins the columns' facts and the network. The arguments are those of the `table` decoder."""

    baseline: Tensor

    def __init__(
        self,
        levels: tuple[int, ...],
        width: int,
        blocks: int,
        components: int,
        dropout: float,
        chained: bool,
        z_gain: float,
        personal: Sequence[int] = (),
        withheld: Sequence[Sequence[int]] = (),
        orders: Sequence[Order] = (),
    ):
        super().__init__()
        self.shape, self.chained, self.components, self.z_gain = (len(levels),), chained, components, z_gain
        count, outputs = len(levels), sum(sizes(components))
        self.columns = Columns(levels, chained, personal)
        self.rules = Rules(self.columns, withheld, orders)
        self.chain = Chain(levels, outputs, width, blocks, dropout)
        # Numbers often follow each other closely, and a network would take long to learn a straight line.
        self.slopes = nn.Parameter(torch.zeros(count, count, components)) if chained else None
        self.register_buffer("baseline", torch.zeros(count, outputs))
        self.initialize(torch.empty(0, count))

    @torch.no_grad()
    def initialize(self, x: Tensor) -> None:
        """Measure the columns, and start from their marginals."""
        shares = self.columns.initialize(x)
        hole, logits, loc, log_scale = self.baseline.split(sizes(self.components), -1)
        hole.copy_(((x.isnan().sum(0) + 0.5) / (len(x) + 1)).logit()[:, None])
        smooth = shares[:, -1:].expand(-1, self.components) / self.components
        logits.copy_(torch.cat([shares[:, :-1], smooth], 1).log().clamp(min=NEVER))
        # Together the components come close to the standard normal.
        loc.copy_(0.85 * torch.special.ndtri((torch.arange(self.components) + 0.5) / self.components))
        log_scale.fill_(-1.05)
        for j, size in self.chain.large.items():
            counts = x[:, j].nan_to_num(size).long().bincount(minlength=size)[:size]
            self.chain.choosers.get_parameter(f"{j}.bias").copy_((counts + 0.5).log())

    def exact_ties(self) -> Tensor:
        """Which of each column's ties held in all training rows, or nearly all."""
        return self.baseline[:, 1 + SPIKES : 1 + SPIKES + TIES] > EXACT

    def restrict(self, forecast: Forecast, x: Tensor | None = None) -> Forecast:
        """The forecast without withheld levels, nor what the rules forbid beside the values in `x`."""
        return self.rules.restrict(forecast, x, self.exact_ties())

    def forecast(self, from_z: Tensor, cells: Cells | None = None, visible: Tensor | None = None) -> Forecast:
        """Every column's distribution. Column j sees the cell i where `visible[..., j, i]`, or else only z."""
        from_z = from_z[..., None, :].bfloat16() if uses_bf16.get() else from_z[..., None, :]
        if cells is None or visible is None:
            return self.forecast_from(from_z.expand(*from_z.shape[:-2], *self.shape, -1), EVERY)
        features = self.columns.features(cells)
        heard = visible.to(from_z.dtype) @ self.chain.messages(features, cells)
        ties = None
        if any(self.columns.has_tie):
            ties = self.columns.tied_values(cells.value, visible & cells.present[..., None, :])
        return self.forecast_from(heard + from_z, EVERY, visible * features[..., None, :, 0], ties)

    def forecast_from(
        self, heard: Tensor, columns: slice, scores: Tensor | None = None, ties: tuple[Tensor, Tensor] | None = None
    ) -> Forecast:
        """The same for some columns, from what they have heard and the normal `scores` that they see."""
        outputs, level_logits = self.chain(heard, columns)
        if ties is not None:  # only an exact tie may leave the range of the training rows
            (values, usable), facts = ties, self.columns.facts(columns)
            inside = (values >= facts.low[:, None]) & (values <= facts.high[:, None])
            ties = values, usable & (inside | self.exact_ties()[columns])
        forecast = Forecast(self.columns, columns, outputs + self.baseline[columns], level_logits, ties)
        if scores is not None and self.slopes is not None:
            forecast.loc = forecast.loc + torch.einsum("...ji,jim->...jm", scores, self.slopes[columns])
        return forecast
