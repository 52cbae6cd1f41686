"""The fixed part of a table's model: the way from a cell's value to what the network reads and predicts, and back."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....limits import reserve
from ....parts.scaling import soften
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

    def __init__(self, levels: tuple[int, ...], tied: bool, personal: Sequence[int] = ()):
        super().__init__()
        self.levels, self.tied, self.personal = levels, tied, list(personal)
        self.register_buffer("is_personal", torch.tensor([j in personal for j in range(len(levels))]), persistent=False)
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
                chosen, rest = find_spikes(values, counts, spacing, SPIKES - len(fills))
            else:  # no rows yet: any number will do
                values, rest = np.sinh(np.linspace(-3, 3, 1000)), np.exp(-(np.linspace(-3, 3, 1000) ** 2)) * 7
                spacing, chosen, counts = find_spacing(values), np.arange(0), rest
            knots = find_knots(values, rest, spacing.step)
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
        self.has_holes = bool(facts.has_holes.any())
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

    def is_fill(self, x: Tensor, columns: slice = EVERY) -> Tensor:
        """Which cells hold a fill value, which is a spike outside its column's range."""
        facts = self.facts(columns)
        return ((x < facts.low) | (x > facts.high)) & (x[..., None] == self.spikes(columns)).any(-1)

    def misfits(self, x: Tensor) -> list[int]:
        """The columns in which so many of these values lie outside the range that they could not be drawn."""
        facts, x = self.facts(), x.to(self.facts_bits.device)
        if np.array_equal(torch.stack(facts).cpu(), self._measure(np.empty((0, len(self.levels))))[0]["facts"]):
            return list(range(len(self.levels)))  # no rows have been measured
        outside = (((x < facts.low - facts.step) | (x > facts.high + facts.step)) & ~self.is_fill(x)).sum(0)
        return ((outside > 0.2 * (~x.isnan()).sum(0)) & (outside > 4)).nonzero().flatten().tolist()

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

    def features(self, cells: Cells, columns: slice = EVERY) -> Tensor:
        """What the network sees of each cell. The first is its normal score."""
        facts, dtype = self.facts(columns), cells.start.dtype
        flags = torch.cat([cells.spike, cells.present[..., None], ~cells.present[..., None]], -1).to(dtype)
        if all(self.levels[columns]):
            return F.pad(flags, (2 + RAMPS, 0))
        is_number = cells.present & (facts.levels == 0)
        score = (cells.start + cells.length / 2).clamp(-5, 5)
        size = soften(((cells.value - facts.centre) / facts.spread).clamp(-1e3, 1e3).to(dtype))
        corners = torch.linspace(-2.2, 2.2, RAMPS, dtype=dtype, device=score.device)
        ramps = ((score[..., None] - corners) * 2).clamp(-0.5, 0.5)
        numbers = torch.cat([score[..., None], size[..., None], ramps], -1) * is_number[..., None]
        return torch.cat([numbers, flags], -1)

    def to_scores(self, x: Tensor, columns: slice = EVERY) -> Tensor:
        """Normal scores. Beyond the training rows they grow as a logarithm, so that no value is impossible."""
        facts = self.facts(columns)
        inside = x.clamp(facts.low - facts.step / 2, facts.high + facts.step / 2)
        beyond = (x - inside) / facts.spread
        return _follow(inside, *self._line(columns)) + 2 * beyond.sign() * (beyond.abs() + 1).log()

    def from_scores(self, scores: Tensor, columns: slice = EVERY) -> Tensor:
        """The values with these scores, within the range of the training rows."""
        facts = self.facts(columns)
        return _follow(scores.double(), *self._line(columns)[::-1]).clamp(facts.low, facts.high)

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
        place = torch.searchsorted(keys, (key - slack).contiguous()).clamp(max=keys.shape[1] - 1)
        listed = ((keys.gather(1, place) - key).abs() < slack).T.reshape(*x.shape[:-1], 1, -1)
        entry = self.snap(entries.gather(1, place).T.reshape(listed.shape), columns)
        seen = visible.gather(-1, by[:, None].expand(*visible.shape[:-1], 1)).transpose(-1, -2)
        values, usable = torch.cat([values, entry], -2), torch.cat([usable, listed & seen], -2)
        return values.transpose(-1, -2), usable.transpose(-1, -2)


def _floats(bits: Tensor) -> Tensor:
    # ONNX cannot read bits as another type, so an exported graph gets the numbers as constants.
    return torch.from_numpy(bits.numpy().view(np.float64)) if torch.jit.is_tracing() else bits.view(torch.float64)


def _follow(x: Tensor, across: Tensor, up: Tensor) -> Tensor:
    """Each column of `x` along its own line. The lines' corners are padded with infinity."""
    points = x.reshape(-1, x.shape[-1]).T.contiguous()
    last = across.isfinite().sum(1, keepdim=True) - 1
    if torch.jit.is_tracing():  # ONNX has no search
        passed = (across[:, None] < points[..., None]).sum(-1)
    else:
        passed = torch.searchsorted(across, points)
    right = torch.minimum(passed, last).clamp(min=1)
    left = right - 1
    x0, y0 = across.gather(1, left), up.gather(1, left)
    return (y0 + (points - x0) / (across.gather(1, right) - x0) * (up.gather(1, right) - y0)).T.reshape(x.shape)
