"""Comparisons of two sets of a table's rows, as the model's numbers."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from .columns import Column
from .decoder.part import MAX_CHAINED
from .rules import find_rules, stated, stated_ties

BINS = 10  #: into how many groups a column's values are put. Holes have one more


def auc(higher: np.ndarray, lower: np.ndarray) -> float:
    """The chance that one of the first scores is above one of the second. A tie counts half."""
    return float(_rank(higher, np.sort(lower)).mean())


def _rank(values: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each value's place among the sorted `known` ones, from 0 to 1. Equal values share the middle of their places."""
    return (known.searchsorted(values, "left") + known.searchsorted(values, "right")) / max(1, 2 * len(known))


def detection(real: np.ndarray, drawn: np.ndarray, is_category: np.ndarray) -> float:
    """1 − (2·AUC − 1) of boosted trees between the two, by three-fold cross-validation."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.model_selection import StratifiedKFold, cross_val_score

    x, labels = np.concatenate([real, drawn]), np.repeat([0, 1], [len(real), len(drawn)])
    x[:, np.isnan(x).mean(0) > 0.99] = 0  # the trees refuse a column that is empty in a fold
    trees = HistGradientBoostingClassifier(categorical_features=is_category & (np.nanmax(x, 0) < 250), random_state=0)
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    return min(1.0, float(2 - 2 * cross_val_score(trees, x, labels, cv=folds, scoring="roc_auc").mean()))


def share_among(rows: np.ndarray, others: np.ndarray) -> float:
    """The share of the rows that equal one of the others, to twelve digits."""

    def keys(x: np.ndarray) -> list[bytes]:
        fraction, exponent = np.frexp(np.nan_to_num(x, nan=np.pi * 1e300) + 0.0)
        return [row.tobytes() for row in np.ldexp(fraction.round(12), exponent)]

    known = set(keys(others))
    return float(np.mean([key in known for key in keys(rows)]))


class Space:
    """Numbers by their rank among these training `rows`, so that no column's units or tails count."""

    def __init__(self, rows: np.ndarray, is_category: np.ndarray):
        self.sorted, self.is_category = [np.sort(values[~np.isnan(values)]) for values in rows.T], is_category

    def _ranks(self, x: np.ndarray) -> np.ndarray:
        ranks = [_rank(values, known) for values, known in zip(x.T, self.sorted, strict=True)]
        return np.where(np.isnan(x), np.nan, np.stack(ranks, 1))

    def gaps(self, x: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The total variation between two equal sets, in each pair of columns. The diagonal has single ones."""

        def counts(rows: np.ndarray) -> torch.Tensor:
            bins = np.nan_to_num((self._ranks(rows)[:, :MAX_CHAINED] * BINS).clip(max=BINS - 1), nan=BINS)
            flags = F.one_hot(torch.from_numpy(bins).long(), BINS + 1).flatten(1).float()
            return (flags.T @ flags).reshape(bins.shape[1], BINS + 1, -1, BINS + 1)

        return (counts(x) - counts(other)).abs().sum((1, 3)).double().numpy() / (2 * len(x))

    def distances(self, x: np.ndarray, others: np.ndarray) -> np.ndarray:
        """From each row to the nearest of the others: the numbers' differences in rank, and 1 for each other level."""
        ranks = [
            torch.from_numpy(np.nan_to_num(self._ranks(rows), nan=-0.5)[:, ~self.is_category]) for rows in (x, others)
        ]
        levels = [torch.from_numpy(np.nan_to_num(rows[:, self.is_category], nan=-1)) for rows in (x, others)]
        nearest = [
            (torch.cdist(numbers, ranks[1], p=1) + torch.cdist(codes, levels[1], p=0)).amin(1)
            for numbers, codes in zip(ranks[0].split(500), levels[0].split(500), strict=True)
        ]
        return torch.cat(nearest).numpy()


def broken_rules(
    columns: Sequence[Column], train: np.ndarray, drawn: np.ndarray, held_out: np.ndarray
) -> dict[str, tuple[float, float]]:
    """For each rule of the training rows, the shares of the other two sets that break it."""
    rules = [*stated_ties(columns, train), *stated(find_rules(columns, train), columns)]
    ours, real = torch.from_numpy(drawn), torch.from_numpy(held_out)
    return {words: (int(test(ours).sum()) / len(ours), int(test(real).sum()) / len(real)) for words, test in rules}
