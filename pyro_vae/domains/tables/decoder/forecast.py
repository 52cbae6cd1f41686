"""The distribution of each cell, once the network has heard from the others."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ....distributions import bound
from ....distributions.likelihoods import log_logistic_mass
from .facts import Cells, Columns
from .measuring import SPIKES
from .ties import TIES

NEVER = -1e4  #: the logit of a choice that a cell does not have
BLURRED = -1.4  #: the least log-scale in a personal column. A sharper one could learn each person's value by heart
NEW_LEVEL = -25.0  #: the log-probability of a category that training never saw


def sizes(components: int) -> list[int]:
    """How a column's outputs divide: a hole's logit, the choices' logits, the components' places and their widths."""
    return [1, SPIKES + TIES + components, components, components]


class Forecast:
    """A cell is a hole or else one of: a spike, what a tie gives, or a draw from a logistic in normal scores.

    A column with many levels has `level_logits` in place of the logistics.

    Args:
        table: The facts of all columns.
        columns: Those that this is for.
        outputs: The network's, divided by `sizes`.
        level_logits: By the column's place among `columns`.
        ties: What `Columns.tied_values` gives, if the table has any.
    """

    def __init__(
        self,
        table: Columns,
        columns: slice,
        outputs: tuple[Tensor, Tensor, Tensor, Tensor],
        level_logits: dict[int, Tensor],
        ties: tuple[Tensor, Tensor] | None,
    ):
        self.table, self.columns, self.facts, self.level_logits = table, columns, table.facts(columns), level_logits
        hole, logits, self.loc, log_scale = outputs
        self.components = self.loc.shape[-1]
        self.hole, self.log_scale = hole.squeeze(-1), bound(log_scale + 2, 7) - 2
        if table.personal:
            floored = BLURRED + F.softplus(self.log_scale - BLURRED, beta=4)
            self.log_scale = torch.where(table.is_personal[columns, None], floored, self.log_scale)
        self.tied = None
        if any(table.has_tie[columns]):
            usable = ties[1] if ties else torch.zeros(TIES, dtype=torch.bool, device=logits.device)
            logits = logits + F.pad(~usable * NEVER, (SPIKES, self.components))
            self.tied = ties[0] if ties else None
        self.logits = logits
        self.window: tuple[Tensor, Tensor] | None = None

    def narrow(self, low: Tensor, high: Tensor) -> None:
        """Keep draws and guesses between these bounds, or at a fill value."""
        self.window, values, slack = (low, high), self._exact_values(), self.facts.step / 2
        outside = (values < (low - slack)[..., None]) | (values > (high + slack)[..., None])
        self.logits = self.logits + F.pad((outside & ~self._fills()) * NEVER, (0, self.components))

    def log_mass(self, cells: Cells) -> Tensor:
        """The log-probability of all that each value stands for, given that it is no hole."""
        sharpness = (-self.log_scale).exp()
        start, length = (cells.start[..., None] - self.loc) * sharpness, cells.length[..., None] * sharpness
        smooth = log_logistic_mass(start, start + length, length)
        for place, logits in self.level_logits.items():
            level = cells.value[..., place].clamp(0, logits.shape[-1] - 1).long().expand(logits.shape[:-1])
            chosen = logits.log_softmax(-1).gather(-1, level[..., None])[..., None]
            smooth = smooth.slice_scatter(chosen.expand(*smooth.shape[:-2], 1, self.components), -2, place, place + 1)
        exact = F.pad(cells.spike, (0, TIES))
        if self.tied is not None:
            hit = (cells.value[..., None] - self.tied).abs() < cells.reach[:, None]
            exact = exact | F.pad(hit, (SPIKES, 0))
        exact = (~exact * NEVER).to(smooth.dtype).expand(*smooth.shape[:-1], -1)
        mass = _log_sum_exp(self.logits + torch.cat([exact, smooth], -1)) - _log_sum_exp(self.logits)
        is_new = (self.facts.levels > 0) & ((cells.value >= self.facts.levels) | (cells.value < 0))
        return mass.masked_fill(is_new, NEW_LEVEL)

    def log_chance(self, cells: Cells) -> Tensor:
        """The log-probability that `draw` gives each cell, be it a value or a hole."""
        kept = self._within_range()[0].sum(-1) / _relative_exp(self.logits)[0].sum(-1)
        low, high = self._ends()
        possible = (cells.value > low) & (cells.value < high) & self.table.keeps_calendar(cells.value, self.columns)
        possible = possible | self.table.is_fill(cells.value, self.columns)
        if self.tied is not None:
            hit = (cells.value[..., None] - self.tied).abs() < cells.reach[:, None]
            possible = possible | (hit & (self.logits[..., SPIKES : SPIKES + TIES] > NEVER / 2)).any(-1)
        chance = torch.where(cells.present, self.log_mass(cells) - kept.log(), 0) + self.log_prob_of_holes(cells)
        return chance.masked_fill(~torch.where(cells.present, possible, self.facts.has_holes > 0), -math.inf)

    def log_prob_of_holes(self, cells: Cells) -> Tensor:
        """That each cell is a hole or not, as it is. A column that had none in training adds nothing."""
        return F.logsigmoid(torch.where(cells.present, -self.hole, self.hole)) * (self.facts.has_holes > 0)

    def draw(self, holes: bool) -> Tensor:
        """Values within the range of the training rows and, with `holes`, NaN."""
        if all(self.table.levels[self.columns]):  # categories have no use for the logistics
            choice = _choose(_relative_exp(self.logits)[0])
            value = torch.zeros_like(self.hole, dtype=torch.float64)
        else:
            weights, low, high = self._within_range()
            choice = _choose(weights)
            component = (choice - SPIKES - TIES).clamp(min=0)
            loc, log_scale, low, high = (t.gather(-1, component) for t in (self.loc, self.log_scale, low, high))
            score = loc + log_scale.exp() * low.lerp(high, torch.rand_like(low)).logit(1e-7)
            value = self._at_a_step(self.table.from_scores(score.squeeze(-1), self.columns))
        for place, logits in self.level_logits.items():
            value[..., place] = _choose(logits.softmax(-1))[..., 0]
        exact = self._exact_values().expand(*choice.shape[:-1], -1).gather(-1, choice.clamp(max=SPIKES + TIES - 1))
        value = torch.where(choice[..., 0] < SPIKES + TIES, exact[..., 0], value)
        if holes and self.table.has_holes:
            is_hole = (torch.rand_like(self.hole) < self.hole.sigmoid()) & (self.facts.has_holes > 0)
            value = value.masked_fill(is_hole, math.nan)
        return value

    def best_guess(self) -> Tensor:
        """Each number's mean, rounded to its steps, and each category's mode. A fill value is not averaged."""
        weights, low, high = self._within_range()
        weights = (weights / weights.sum(-1, keepdim=True)).double()
        levels = (torch.arange(6).to(low) + 0.5) / 6
        quantiles = low[..., None].lerp(high[..., None], levels).logit(1e-7)
        scores = self.loc[..., None] + self.log_scale.exp()[..., None] * quantiles
        scores = scores.movedim(scores.ndim - 3, scores.ndim - 1)  # the ONNX exporter takes no negative axes here
        means = self.table.from_scores(scores, self.columns).mean(-2).transpose(-1, -2)
        values = torch.cat([self._exact_values().nan_to_num(0).expand(*means.shape[:-1], -1), means], -1)
        offsets = values - self.facts.low[:, None]  # so that rounding in the weights cannot move a large value
        if any(self.table.fill_values[self.columns]):
            at_fill = weights * F.pad(self._fills(), (0, self.components))
            likeliest = at_fill.argmax(-1, keepdim=True)
            ordinary = (weights - at_fill) / (weights - at_fill).sum(-1, keepdim=True)
            mean = self._at_a_step(self.facts.low + (ordinary * offsets).sum(-1))
            mean = torch.where(at_fill.sum(-1) > 0.5, values.gather(-1, likeliest)[..., 0], mean)
        else:
            mean = self._at_a_step(self.facts.low + (weights * offsets).sum(-1))
        guess = torch.where(self.facts.levels > 0, weights[..., :SPIKES].argmax(-1), mean)
        for place, logits in self.level_logits.items():
            guess[..., place] = logits.argmax(-1)
        if self.tied is not None:  # a category has no other tie than its lookup, which is the last
            guess = torch.where(
                (self.facts.levels > 0) & (weights[..., SPIKES + TIES - 1] > 0.5), self.tied[..., -1], guess
            )
        return guess

    def _fills(self) -> Tensor:
        """Which of each column's spikes and ties are fill values."""
        return F.pad(self.table.is_fill(self.table.spikes(self.columns).T, self.columns).T, (0, TIES))

    def _at_a_step(self, value: Tensor) -> Tensor:
        return self.table.nearest(value, self.columns, *self.window or ())

    def _ends(self) -> tuple[Tensor, Tensor]:
        """Where the values that may be drawn begin and end."""
        facts, low, high = self.facts, self.facts.low, self.facts.high
        if self.window is not None:
            low, high = torch.maximum(low, self.window[0]), torch.minimum(high, self.window[1])
        return low - facts.step / 2, high + facts.step / 2

    def _exact_values(self) -> Tensor:
        spikes = F.pad(self.table.spikes(self.columns), (0, TIES))
        if self.tied is None:
            return spikes
        return torch.cat([spikes[:, :SPIKES].expand(*self.tied.shape[:-1], -1), self.tied], -1)

    def _within_range(self) -> tuple[Tensor, Tensor, Tensor]:
        """The choices' weights in the range of the training rows, and each component's CDF at its two ends."""
        facts, ends = self.facts, self.table.to_scores(torch.stack(self._ends()), self.columns)
        sharpness = (-self.log_scale).exp()
        low, high = (((end[..., None] - self.loc) * sharpness).sigmoid() for end in ends.to(self.loc.dtype))
        inside = (high - low).clamp(min=1e-6).masked_fill(facts.levels[:, None] > 0, 1)
        return _relative_exp(self.logits)[0] * F.pad(inside, (SPIKES + TIES, 0), value=1), low, high


def _choose(weights: Tensor) -> Tensor:
    """A position along the last axis, which keeps a length of one. One with next to no weight is never chosen."""
    running = weights.cumsum(-1)
    return torch.searchsorted(running, (1 - torch.rand_like(running[..., :1])) * running[..., -1:])


def _relative_exp(x: Tensor) -> tuple[Tensor, Tensor]:
    """exp(x − the largest), and the largest. It stops at e⁻⁴⁰, since numbers that underflow are slow."""
    largest = x.detach().amax(-1, keepdim=True)
    return F.hardtanh(x - largest, -40, 1).exp(), largest.squeeze(-1)


def _log_sum_exp(x: Tensor) -> Tensor:
    weights, largest = _relative_exp(x)
    return weights.sum(-1).log() + largest
