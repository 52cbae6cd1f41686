"""From what a column sees to its distribution."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ....runtime import uses_bf16
from .chain import Chain
from .facts import EVERY, Cells, Columns
from .findings import Findings
from .forecast import NEVER, Forecast, sizes
from .measuring import SPIKES
from .regression import Expected, Regression
from .rules import Rules
from .ties import TIES

EXACT = math.log(150)  #: the log-odds from which a tie counts as a rule without exceptions


class Sight(NamedTuple):
    """What the columns see of their rows."""

    cells: Cells
    visible: Tensor  #: whether column j sees the cell i, at `[..., j, i]`
    expected: Expected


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
        findings: Findings,
    ):
        super().__init__()
        self.shape, self.chained, self.components, self.z_gain = (len(levels),), chained, components, z_gain
        count, outputs = len(levels), sum(sizes(components))
        self.columns = Columns(levels, chained, findings)
        self.rules = Rules(self.columns, findings if chained else Findings(findings.withheld))
        self.chain = Chain(levels, outputs, width, blocks, dropout)
        # Numbers often follow each other closely, and a network would take long to learn a straight line. The
        # regression has the one for all rows, and the slopes let each component of a mixture depart from it.
        self.regression = Regression(count if chained else 0)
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
        if self.chained:
            scores = torch.cat([self.columns.scores(self.columns.read(some, torch.float64)) for some in x.split(4096)])
            self.regression.initialize(scores.masked_fill(x.isnan(), math.nan), self.columns.order)
        for j, size in self.chain.large.items():
            counts = x[:, j].nan_to_num(size).long().bincount(minlength=size)[:size]
            self.chain.choosers.get_parameter(f"{j}.bias").copy_((counts + 0.5).log())

    def exact_ties(self) -> Tensor:
        """Which of each column's ties held in all training rows, or nearly all."""
        return self.baseline[:, 1 + SPIKES : 1 + SPIKES + TIES] > EXACT

    def restrict(self, forecast: Forecast, x: Tensor | None = None, holes: Tensor | None = None) -> Forecast:
        """The forecast without withheld levels, nor what the rules forbid beside the values in `x` and its `holes`."""
        return self.rules.restrict(forecast, x, holes, self.exact_ties())

    def forecast(self, from_z: Tensor, sight: Sight | None = None) -> Forecast:
        """Every column's distribution, from z and what it sees."""
        from_z = from_z[..., None, :].bfloat16() if uses_bf16.get() else from_z[..., None, :]
        if sight is None:
            return self.forecast_from(from_z.expand(*from_z.shape[:-2], *self.shape, -1), EVERY)
        cells, visible, expected = sight
        features = self.columns.features(cells)
        heard = visible.to(from_z.dtype) @ self.chain.messages(features, cells)
        ties = None
        if any(self.columns.has_tie):
            ties = self.columns.tied_values(cells.value, visible & cells.present[..., None, :])
        return self.forecast_from(heard + from_z, EVERY, (visible * features[..., None, :, 0], expected), ties)

    def in_order(self, cells: Cells, known: Tensor) -> Sight:
        """Each column sees the `known` cells that are drawn before it."""
        turn = self.columns.ties()[-1]
        expected = self.regression.in_order(self.columns.scores(cells), known & cells.present)
        return Sight(cells, (turn < turn[:, None]) & known[..., None, :], expected)

    def among(self, cells: Cells, seen: Tensor) -> Sight:
        """Each column sees the `seen` cells but its own."""
        others = ~torch.eye(seen.shape[-1], dtype=torch.bool, device=seen.device)
        return Sight(cells, seen[..., None, :] & others, self.regression.from_others(self.columns.scores(cells), seen))

    def forecast_from(
        self,
        heard: Tensor,
        columns: slice,
        lines: tuple[Tensor, Expected] | None = None,
        ties: tuple[Tensor, Tensor] | None = None,
    ) -> Forecast:
        """The same for some columns, from what they have heard. `lines` has the normal scores that each sees."""
        if lines is not None:  # a column also hears the score that is expected of it, as if it had sent that
            heard = torch.addcmul(
                heard, *(t.to(heard.dtype) for t in (lines[1].mean[..., None], self.chain.send[columns, 0]))
            )
        outputs, level_logits = self.chain(heard, columns)
        hole, logits, loc, log_scale = (outputs + self.baseline[columns]).split(sizes(self.components), -1)
        if lines is not None and self.slopes is not None:
            scores, (mean, spread) = lines
            loc = loc + torch.einsum("...ji,jim->...jm", scores, self.slopes[columns])
            loc, log_scale = mean[..., None] + spread[..., None] * loc, log_scale + spread[..., None].log()
        if ties is not None:  # only an exact tie may leave the range of the training rows, or their calendar
            (values, usable), facts = ties, self.columns.facts(columns)
            inside = (values >= facts.low[:, None]) & (values <= facts.high[:, None])
            inside = inside & self.columns.keeps_calendar(values.mT, columns).mT if self.columns.calendars else inside
            ties = values, usable & (inside | self.exact_ties()[columns])
        return Forecast(self.columns, columns, (hole, logits, loc, log_scale), level_logits, ties)
