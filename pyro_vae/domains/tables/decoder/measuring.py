"""What the training rows say about each column: its spacing, its spikes and its shape."""

from typing import NamedTuple

import numpy as np
import torch

SPIKES = 16  #: the most values of a column that have a probability of their own
FILLS = 2  #: the most fill values at each end of a column
KNOTS = 256  #: the most corners of the line from a column's values to normal scores


class Spacing(NamedTuple):
    """The values `origin + k * step`."""

    origin: float
    step: float  #: if none exists, the distance within which two values count as one
    exists: bool
    rounding: float = 0.0  #: a power of ten that makes every value whole, or 0


def find_spacing(values: np.ndarray) -> Spacing:
    """The widest spacing that holds these sorted, distinct values."""
    single = bool((values.astype(np.float32) == values).all())
    size = abs(values).max()
    error = np.finfo(np.float32).eps * abs(values) if single else 16 * np.finfo(np.float64).eps * size
    for rounding in 10.0 ** np.arange(16):
        whole = (values * rounding).round()
        if rounding == 1 and size < 2**62 and (whole == values).all():
            error = 0
        elif np.max(error) * rounding > (0.25 if single else 0.01):
            break
        if (abs(whole / rounding - values) <= error).all():
            step = np.gcd.reduce(np.diff(whole.astype(np.int64)), initial=0) or 1
            return Spacing(whole[0] / rounding, step / rounding, True, rounding)
    if len(values) == 1:
        return Spacing(values[0], size / 1000, True)
    gaps = np.diff(values) / np.diff(values).min()  # such as thirds, or pixels over 255
    if gaps.max() < 1e4 and (abs(gaps - gaps.round()) < 1e-3).all():
        return Spacing(values[0], (values[-1] - values[0]) / gaps.round().sum(), True)
    low, high = np.quantile(values, [0.25, 0.75])
    return Spacing(values[0], max(1e-5 * (high - low), 1e-14 * size), False)


def find_fill_values(values: np.ndarray, times: float = 5) -> np.ndarray:
    """Which of these sorted, distinct values lie so many `times` the span of the others away from them, as -999 may.

    There are at most `FILLS` at each end.
    """
    count = len(values)
    for below, above in sorted(np.ndindex(FILLS + 1, FILLS + 1), key=sum, reverse=True):
        first, last = below, count - 1 - above
        if last - first < max(2, 2 * (below + above)):
            continue
        reach = times * (values[last] - values[first])
        if (not below or values[first] - values[first - 1] > reach) and (
            not above or values[last + 1] - values[last] > reach
        ):
            return (np.arange(count) < first) | (np.arange(count) > last)
    return np.zeros(count, bool)


def without_fill_values(values: np.ndarray) -> np.ndarray:
    """A column with NaN in their place."""
    distinct = np.unique(values[~np.isnan(values)])
    return np.where(np.isin(values, distinct[find_fill_values(distinct)]), np.nan, values)


def set_apart(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which values are in the column's range, and which are fill values. The rest are one-off extremes."""
    far = find_fill_values(values)
    inside = ~far
    if counts.sum() >= 30:
        inside[~far] = ~(find_fill_values(values[~far], 1) & (counts[~far] <= 2))
    return inside, far & (counts > 2)


def find_spikes(values: np.ndarray, counts: np.ndarray, spacing: Spacing, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the values that are far commoner than their neighbours, and the counts without their excess."""
    if len(values) <= most and counts.sum() >= 3 * len(values):
        return np.arange(len(values)), np.ones(len(values))
    # The usual count at a step, from the four nearest values on each side.
    at = np.arange(len(values))
    first, last = (at - 4).clip(min=0), (at + 4).clip(max=len(values) - 1)
    running = np.concatenate([[0], counts.cumsum()])
    usual = (running[last + 1] - running[first] - counts) / ((values[last] - values[first]) / spacing.step).clip(min=1)
    stands_out = (counts > 2 * usual + 3 * usual**0.5) & (counts >= max(4, counts.sum() / 2000))
    spikes = np.flatnonzero(stands_out)
    spikes = spikes[np.argsort(-counts[spikes], kind="stable")[:most]]
    rest = counts.astype(float)
    rest[spikes] = usual[spikes].clip(min=1)
    return spikes, rest


def find_knots(values: np.ndarray, counts: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
    """The corners of a rising line that makes the values about standard normal. It is smoother for fewer rows."""
    total, below = counts.sum(), counts.cumsum() - counts
    pieces = int(np.clip(total / 40, 3, KNOTS // 4))
    # Even in probability and then in the normal score, so that the tails are followed too.
    tails = torch.special.ndtr(torch.linspace(-4, -2, 6)).numpy()
    tails = tails[(tails * total >= 4) & (tails < 0.7 / pieces)]
    levels = np.concatenate([np.arange(pieces) / pieces, tails, 1 - tails])
    starts = np.searchsorted(below, levels * total, side="right") - 1
    # A common value gets a piece of the line to itself.
    common = np.argsort(-counts, kind="stable")[: KNOTS // 3]
    common = common[counts[common] >= max(8, total / 1000)]
    ends = np.append(common, len(values) - 1)
    starts = np.concatenate([starts, common])
    edges = np.concatenate([values[starts] - step / 2, values[ends] + step / 2])
    ranks = np.concatenate([below[starts], below[ends] + counts[ends]])
    order = np.lexsort((ranks, edges))
    edges, ranks = edges[order], np.maximum.accumulate(ranks[order])
    apart = np.diff(edges, prepend=-np.inf) > step / 4
    edges, ranks = edges[apart], ranks[apart]
    ranks = ranks + 0.25 * np.arange(len(ranks))  # so that no gap is impossible
    return edges, torch.special.ndtri(torch.from_numpy((ranks + 0.5) / (ranks[-1] + 1))).numpy()
