"""The fixed part of a table's model: the way from a cell's value to what the network reads and predicts, and back."""

import math
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....limits import reserve
from ....parts.scaling import soften
from .findings import Findings
from .lines import follow, search
from .measuring import KNOTS, SPIKES, find_knots, find_spacing, find_spikes, set_apart
from .ties import TIES, Ties, find_ties

RAMPS = 12  #: a number's normal score also reaches the network as this many ramps, side by side
FEATURES = SPIKES + RAMPS + 4
EVERY = slice(None)


class Facts(NamedTuple):
    """One number for each column. A category's value is its position among the column's levels."""

    origin: Tensor
    step: Tensor
    is_spaced: Tensor
    rounding: Tensor
    low: Tensor
    high: Tensor
    centre: Tensor
    spread: Tensor
    levels: Tensor  #: 0 for a number
    has_holes: Tensor


class Cells(NamedTuple):
    """Rows as the network and the density read them. A hole has a harmless value."""

    value: Tensor  #: at one of the column's steps, in float64
    present: Tensor
    reach: Tensor  #: each value stands for all that lie within this distance, which is half a step unless it is blurred
    spike: Tensor  #: which of the column's spikes those are, as one more axis
    start: Tensor  #: the normal score at which they begin
    length: Tensor  #: and how many normal scores they cover


class Columns(nn.Module):
    """Holds what `measuring` finds, as the bits of float64 numbers, which no cast of the model rounds."""

    is_personal: Tensor
    facts_bits: Tensor
    spikes_bits: Tensor
    edges_bits: Tensor
    scores_bits: Tensor
    ends_bits: Tensor

    def __init__(self, levels: tuple[int, ...], tied: bool, findings: Findings):
        super().__init__()
        self.levels, self.tied, self.personal = levels, tied, list(findings.personal)
        self.calendars = {calendar.column: calendar for calendar in findings.calendars}
        self.register_buffer(
            "is_personal", torch.tensor([j in self.personal for j in range(len(levels))]), persistent=False
        )
        self.keys = max(256, *levels)
        reserve(len(levels) * 2 * (KNOTS + tied * (len(levels) + self.keys)))
        for name, array in self._measure(np.empty((0, len(levels))))[0].items():
            self.register_buffer(name + "_bits", torch.from_numpy(array).view(torch.int64))
        self._note_facts()
        self.register_load_state_dict_post_hook(Columns._note_facts)

    def initialize(self, x: Tensor) -> Tensor:
        """Measure the columns. Returns the odds of each spike, of each tie, and of any other value."""
        arrays, shares = self._measure(x.cpu().double().numpy())
        for name, array in arrays.items():
            self.get_buffer(name + "_bits").copy_(torch.from_numpy(array).view(torch.int64))
        self._note_facts()
        return torch.from_numpy(shares)

    def _measure(self, x: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
        count = len(self.levels)
        facts, spikes = np.zeros((len(Facts._fields), count)), np.full((count, SPIKES), np.nan)
        edges, scores = np.full((2, count, KNOTS), np.inf)
        shares, ordinary = np.zeros((count, SPIKES + 1)), np.zeros(x.shape, bool)
        has_holes, x = np.isnan(x).any(0) & ~np.isnan(x).all(0), x.copy()
        if self.personal and len(x):  # a person's own values count once, or they would become spikes and lookups
            first = np.unique(np.nan_to_num(x[:, self.personal]), axis=0, return_index=True)[1]
            x[np.ix_(np.setdiff1d(np.arange(len(x)), first), np.array(self.personal))] = np.nan
        for j, (column, levels) in enumerate(zip(x.T, self.levels, strict=True)):
            seen, fills, fill_counts = column[~np.isnan(column)], column[:0], column[:0]
            counts: np.ndarray
            clock: Any = None
            values, counts = np.unique(seen, return_counts=True)
            if levels:
                values, counts = (
                    np.arange(float(levels)),
                    np.bincount(seen.astype(int), minlength=levels)[:levels] + 0.5,
                )
                spacing, chosen, rest = (
                    find_spacing(np.arange(2.0)),
                    np.arange(levels if levels <= SPIKES else 0),
                    counts,
                )
            elif len(values):
                inside, is_fill = set_apart(values, counts)
                fills, fill_counts, values, counts = values[is_fill], counts[is_fill], values[inside], counts[inside]
                column[(column < values[0]) | (column > values[-1])] = np.nan
                spacing = find_spacing(values)
                if j in self.calendars:
                    step = spacing.step * spacing.exists
                    clock = np.interp(values, *self.calendars[j].open_time(values[0], values[-1], spacing.origin, step))
                chosen, rest = find_spikes(values if clock is None else clock, counts, spacing, SPIKES - len(fills))
            else:  # no rows yet: any number will do
                values, rest = np.sinh(np.linspace(-3, 3, 1000)), np.exp(-(np.linspace(-3, 3, 1000) ** 2)) * 7
                spacing, chosen, counts = find_spacing(values), np.arange(0), rest
            knots = find_knots(values if clock is None else clock, rest, spacing.step)
            edges[j, : len(knots[0])], scores[j, : len(knots[0])] = knots
            used = len(chosen) + len(fills)
            spikes[j, :used] = np.append(values[chosen], fills)
            shares[j, :used] = np.append(counts[chosen], fill_counts) / (counts.sum() + fill_counts.sum())
            shares[j, -1] = levels > SPIKES if levels else max(1 - shares[j].sum(), 0.01 / counts.sum())
            low, centre, high = np.quantile(values, [0.1, 0.5, 0.9])
            ordinary[:, j] = not levels and ~np.isnan(column) & ~np.isin(column, values[chosen])
            spread = max((high - low) / 2.5, spacing.step)
            facts[:, j] = (*spacing, values[0], values[-1], centre, spread, levels, has_holes[j])
        odds = np.zeros((count, TIES))
        arrays = {"facts": facts, "spikes": spikes, "edges": edges, "scores": scores}
        if self.tied:
            ties, odds = find_ties(x, np.equal(self.levels, 0), Facts(*facts).step, ordinary, self.keys)  # type: ignore[arg-type]
            arrays |= ties._asdict()
        return arrays, np.concatenate([shares[:, :-1], odds, shares[:, -1:]], 1)

    def _note_facts(self, _incompatible: object = None) -> None:
        """What is known in Python spares other tables its arithmetic."""
        facts = self.facts()
        self.has_holes, self.steps = bool(facts.has_holes.any()), facts.step.tolist()
        self.has_tie: list[bool] = []
        self.order: list[int] = []  # of drawing
        self.decides: list[list[int]] = [[] for _ in self.levels]  # by a lookup
        spikes = self.spikes()
        is_fill = self.is_fill(spikes.T).T.tolist()
        self.fill_values = [list(compress(*pair)) for pair in zip(spikes.tolist(), is_fill, strict=True)]
        if self.tied:
            formulas, source, *_, turn = self.ties()
            self.has_tie, self.order = (formulas.flatten(1).any(1) | (source >= 0)).tolist(), turn.argsort().tolist()
            for j in (source >= 0).nonzero().flatten().tolist():
                self.decides[int(source[j])].append(j)
        is_large = torch.maximum(facts.low.abs(), facts.high.abs()) > 2**22 * facts.step
        self.needs_float64 = bool(is_large.any()) or any(self.fill_values)
        lines = torch.stack([self.edges_bits, self.scores_bits]).view(torch.float64)
        self._derive("ends", torch.stack([lines[..., 0], lines.nan_to_num(posinf=-math.inf).amax(-1)], 1))
        for j, calendar in self.calendars.items():
            origin, step, is_spaced, _, low, high = (float(fact[j]) for fact in facts[:6])
            line = calendar.open_time(low, high, origin, step * is_spaced)
            self._derive(f"open_time_{j}", torch.from_numpy(line)[:, None])

    def _derive(self, name: str, values: Tensor) -> None:
        self.register_buffer(name + "_bits", values.view(torch.int64).to(self.facts_bits.device), persistent=False)

    def is_fill(self, x: Tensor, columns: slice = EVERY) -> Tensor:
        """Which cells hold a fill value, which is a spike outside its column's range."""
        facts = self.facts(columns)
        return ((x < facts.low) | (x > facts.high)) & (x[..., None] == self.spikes(columns)).any(-1)

    def misfits(self, x: Tensor) -> list[int]:
        """The columns in which many of these values lie further outside the range than it is long."""
        facts, x = self.facts(), x.to(self.facts_bits.device)
        if np.array_equal(torch.stack(facts).cpu(), self._measure(np.empty((0, len(self.levels))))[0]["facts"]):
            return list(range(len(self.levels)))  # no rows have been measured
        span = facts.high - facts.low + facts.step
        outside = (((x < facts.low - span) | (x > facts.high + span)) & ~self.is_fill(x)).sum(0)
        return ((outside > 0.2 * (~x.isnan()).sum(0)) & (outside > 4)).nonzero().flatten().tolist()

    def widen(self, x: Tensor) -> None:
        """Let the range take in these rows too. Every value keeps its normal score, and so its density."""
        facts, x = self.facts(), x.to(self.facts_bits.device, torch.float64)
        x = self.snap(x.masked_fill(self.is_fill(x), math.nan))
        for j in (((x < facts.low) | (x > facts.high)).any(0) & (facts.levels == 0)).nonzero().flatten().tolist():
            values, counts = np.unique(x[~x[:, j].isnan(), j].cpu().numpy(), return_counts=True)
            values = values[set_apart(values, counts)[0]]
            facts.low[j].clamp_(max=values[0])
            facts.high[j].clamp_(min=values[-1])
        self._note_facts()

    def facts(self, columns: slice = EVERY) -> Facts:
        return Facts(*_floats(self.facts_bits)[:, columns])

    def spikes(self, columns: slice = EVERY) -> Tensor:
        """Each column's spikes, and then NaN."""
        return _floats(self.spikes_bits)[columns]

    def snap(self, x: Tensor, columns: slice = EVERY) -> Tensor:
        """The nearest values at the columns' steps."""
        facts = self.facts(columns)
        snapped = facts.origin + ((x - facts.origin) / facts.step).round() * facts.step
        snapped = torch.where(facts.rounding > 0, (snapped * facts.rounding).round() / facts.rounding, snapped)
        snapped = torch.where(facts.is_spaced > 0, snapped, x)
        return torch.where(self.is_fill(x, columns), x, snapped) if any(self.fill_values[columns]) else snapped

    def nearest(self, x: Tensor, columns: slice, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
        """The nearest values at the columns' steps and on their calendars, between these bounds if there are any."""
        x = self.snap(x if low is None or high is None else torch.minimum(torch.maximum(x, low), high), columns)
        if not (clocked := self._clocked(columns)):
            return x
        clock, nudge = self._open_time(x, columns), self.facts(columns).step / 4
        before, after = (
            self.snap(self._open_time(clock + gap, columns, back=True), columns) for gap in (-nudge, nudge)
        )
        later = after - x < x - before
        later = later if low is None or high is None else (later & (after <= high)) | (before < low)
        is_timed = torch.tensor([place in clocked for place in range(x.shape[-1])], device=x.device)
        return torch.where(is_timed & (after - before > 4 * nudge), torch.where(later, after, before), x)

    def keeps_calendar(self, x: Tensor, columns: slice) -> Tensor:
        """Which values a calendar allows. A column without one allows all."""
        if not self._clocked(columns):
            return torch.ones_like(x, dtype=torch.bool)
        nudge = self.facts(columns).step / 4
        return self._open_time(x + nudge, columns) - self._open_time(x - nudge, columns) > nudge

    def _clocked(self, columns: slice) -> dict[int, int]:
        """The columns that have a calendar, by their places among these."""
        among = range(len(self.levels))[columns]
        return {among.index(j): j for j in self.calendars if j in among}

    def _open_time(self, x: Tensor, columns: slice, back: bool = False) -> Tensor:
        """Times by a clock that stops while their calendar is closed, or `back` from that."""
        for place, j in self._clocked(columns).items():
            times, clock = _floats(self.get_buffer(f"open_time_{j}_bits"))
            moved = follow(x[..., place : place + 1], *((clock, times) if back else (times, clock)))
            x = torch.cat([x[..., :place], moved, x[..., place + 1 :]], -1)
        return x

    def read(self, x: Tensor, dtype: torch.dtype, columns: slice = EVERY, blur: float = 0) -> Cells:
        """With `blur`, a number stands for all within that fraction of its column's spread."""
        facts, present = self.facts(columns), ~x.isnan()
        value = self.snap(torch.where(present, x.double(), facts.low), columns)
        reach = torch.maximum(facts.step / 2, blur * facts.spread * (facts.levels == 0))
        start, stop = value, value + 1
        if not all(self.levels[columns]):  # categories have no use for scores
            start, stop = self.to_scores(torch.stack([value - reach, value + reach]), columns)
        spike = ((value[..., None] - self.spikes(columns)).abs() < reach[:, None]) & present[..., None]
        return Cells(value, present, reach, spike, start.to(dtype), (stop - start).clamp(min=1e-20).to(dtype))

    def scores(self, cells: Cells, columns: slice = EVERY) -> Tensor:
        """A number's normal score, 0 or 1 for a category of two levels, and 0 for one of more."""
        levels, score = self.facts(columns).levels, (cells.start + cells.length / 2).clamp(-5, 5)
        return torch.where(levels == 0, score, ((cells.value == 1) & (levels == 2)).to(score.dtype))

    def features(self, cells: Cells, columns: slice = EVERY) -> Tensor:
        """What the network sees of each cell. The first is its normal score."""
        facts, dtype = self.facts(columns), cells.start.dtype
        flags = torch.cat([cells.spike, cells.present[..., None], ~cells.present[..., None]], -1).to(dtype)
        if all(self.levels[columns]):
            return F.pad(flags, (2 + RAMPS, 0))
        is_number = cells.present & (facts.levels == 0)
        score = self.scores(cells, columns)
        size = soften(((cells.value - facts.centre) / facts.spread).clamp(-1e3, 1e3).to(dtype))
        corners = torch.linspace(-2.2, 2.2, RAMPS, dtype=dtype, device=score.device)
        ramps = ((score[..., None] - corners) * 2).clamp(-0.5, 0.5)
        numbers = torch.cat([score[..., None], size[..., None], ramps], -1) * is_number[..., None]
        return torch.cat([numbers, flags], -1)

    def to_scores(self, x: Tensor, columns: slice = EVERY) -> Tensor:
        """Normal scores. Beyond the measured rows they grow as a logarithm, so that no value is impossible."""
        x = self._open_time(x, columns)
        inside = x.clamp(*_floats(self.ends_bits)[0, :, columns])
        beyond = (x - inside) / self.facts(columns).spread
        return follow(inside, *self._line(columns)) + 2 * beyond.sign() * (beyond.abs() + 1).log()

    def from_scores(self, scores: Tensor, columns: slice = EVERY) -> Tensor:
        """The values with these scores, within the range of the training rows."""
        facts, inside = self.facts(columns), scores.double().clamp(*_floats(self.ends_bits)[1, :, columns])
        beyond = (scores - inside).clamp(-40, 40) / 2
        x = follow(inside, *self._line(columns)[::-1]) + beyond.sign() * (beyond.abs().exp() - 1) * facts.spread
        return self._open_time(x, columns, back=True).clamp(facts.low, facts.high)

    def _line(self, columns: slice) -> tuple[Tensor, Tensor]:
        return _floats(self.edges_bits)[columns], _floats(self.scores_bits)[columns]

    def ties(self, columns: slice = EVERY) -> list[Tensor]:
        """The fields of `Ties`."""
        return [_floats(self.get_buffer(name + "_bits"))[columns] for name in Ties._fields]

    def tied_values(self, x: Tensor, visible: Tensor, columns: slice = EVERY) -> tuple[Tensor, Tensor]:
        """What each tie of these columns gives, and whether it may be used.

        Args:
            x: Whole rows, without NaN.
            visible: For each of these columns, the values that it may read.
            columns: Which columns.
        """
        (formulas, source, keys, entries, _), facts = self.ties(columns), self.facts(columns)
        weights, offsets = formulas[..., :-1], formulas[..., -1]
        values = self.snap(torch.einsum("...i,jti->...tj", x, weights) + offsets.T, columns)
        lacking = torch.einsum("...ji,jti->...tj", (~visible).float(), (weights != 0).float())
        # A formula may leave the range of the training rows, but not their sign.
        signed = ((values >= 0) | (facts.low < 0)) & ((values <= 0) | (facts.high > 0))
        usable = (lacking == 0) & (weights != 0).any(-1).T & signed

        by = source.clamp(min=0).long()
        key, slack = x.index_select(-1, by).reshape(-1, len(by)).T, self.facts().step[by, None] / 2
        place = search(keys, key - slack).clamp(max=keys.shape[1] - 1)
        listed = ((keys.gather(1, place) - key).abs() < slack).T.reshape(*x.shape[:-1], 1, -1)
        entry = self.snap(entries.gather(1, place).T.reshape(listed.shape), columns)
        seen = visible.gather(-1, by[:, None].expand(*visible.shape[:-1], 1)).transpose(-1, -2)
        values, usable = torch.cat([values, entry], -2), torch.cat([usable, listed & seen], -2)
        return values.transpose(-1, -2), usable.transpose(-1, -2)


def _floats(bits: Tensor) -> Tensor:
    # ONNX cannot read bits as another type, so an exported graph gets the numbers as constants.
    return torch.from_numpy(bits.numpy().view(np.float64)) if torch.jit.is_tracing() else bits.view(torch.float64)
