"""Exact ties between columns, which a network would only ever come close to.

A number may follow from others by a linear formula: a copy, a change of units, a total. Any column may follow from
another by a lookup, as a state does from a postal code.
"""

from typing import NamedTuple

import numpy as np

FORMULAS = 3  #: the most formulas for one column
TIES = FORMULAS + 1  #: and then its lookup
ROWS = 4096  #: how many rows are searched


class Ties(NamedTuple):
    """Each array has the columns along its first axis."""

    formulas: np.ndarray  #: for each: the weight of every column, and then a constant. An unused one is all zero
    source: np.ndarray  #: the column that it is looked up by, or -1
    keys: np.ndarray  #: the source's values in rising order, and then infinity
    values: np.ndarray  #: its own value for each
    turn: np.ndarray  #: its place in the order of drawing: from left to right, but after those that it follows from


def find_ties(
    x: np.ndarray, is_number: np.ndarray, steps: np.ndarray, ordinary: np.ndarray, keys: int
) -> tuple[Ties, np.ndarray]:
    """The ties in these rows, and for each column and tie the odds that it holds.

    Args:
        x: The rows.
        is_number: Which columns are no categories.
        steps: Each column's step.
        ordinary: Which cells hold a number that is no spike. Two zeros are equal by chance.
        keys: The most entries of a lookup.
    """
    count = x.shape[1]
    odds, formulas = np.zeros((count, TIES)), np.zeros((count, FORMULAS, count + 1))
    source, table = np.full(count, -1.0), np.stack([np.full((count, keys), np.inf), np.zeros((count, keys))])
    for j, i in _find_sources(x, keys).items():
        pairs, counts = np.unique(x[~np.isnan(x[:, [i, j]]).any(1)][:, [i, j]], axis=0, return_counts=True)
        order = np.lexsort((-counts, pairs[:, 0]))
        commonest = order[np.unique(pairs[order, 0], return_index=True)[1]]
        source[j], table[:, j, : len(commonest)] = i, pairs[commonest].T
        odds[j, -1] = counts[commonest].sum() / (counts.sum() - counts[commonest].sum() + 0.1)

    x, ordinary = np.where(is_number, x[:ROWS], np.nan), ordinary[:ROWS]
    found: list[list[tuple[float, np.ndarray]]] = [[] for _ in range(count)]
    derived = source >= 0
    for equation in _find_equations(x, is_number & ~derived, steps, ordinary):
        members = np.flatnonzero(equation[:-1])
        residual = abs(x[:, members] @ equation[members] + equation[-1])
        for j in members.tolist():
            hits, tried = (residual <= abs(equation[j]) * steps[j] / 2).sum(), (~np.isnan(residual)).sum()
            formula = np.where(np.arange(count + 1) == j, 0, -equation / equation[j])
            if not any(np.allclose(formula, other) for _, other in found[j]):
                found[j].append((hits / (tried - hits + 0.1), formula))
        if len(members) > 2 and not derived[members].any():  # a total is drawn after its parts
            derived[members[(abs(equation[members]) * np.nanstd(x[:, members], 0)).argmax()]] = True

    turn = np.argsort(np.argsort(derived.astype(int) + (source >= 0), kind="stable"))
    for j, own in enumerate(found):
        later = np.append(turn > turn[j], False)
        for slot, pair in enumerate(sorted(own, key=lambda pair: (pair[1][later].any(), -pair[0]))[:FORMULAS]):
            odds[j, slot], formulas[j, slot] = pair
    return Ties(formulas, source, table[0], table[1], turn.astype(float)), odds


def _find_sources(x: np.ndarray, most: int) -> dict[int, int]:
    """For each column that another decides, that other. No source has a source itself."""
    distinct = np.array([len(np.unique(column[~np.isnan(column)])) for column in x.T])
    sources: dict[int, int] = {}
    for i in np.argsort(-distinct, kind="stable").tolist():
        if i in sources or not 2 <= distinct[i] <= most:
            continue
        rows = x[np.argsort(x[: 4 * ROWS, i], kind="stable")]
        shuffled = rows[np.random.default_rng(0).permutation(len(rows))]
        # Neighbours that share the source must agree, where two rows taken at random would often differ.
        pairs = (rows[1:, [i]] == rows[:-1, [i]]) & ~np.isnan(rows[1:] + rows[:-1])
        differ, by_chance = ((pairs & (abs(np.diff(some, axis=0)) > 0)).sum(0) for some in (rows, shuffled))
        for j in np.flatnonzero((by_chance >= 20) & (differ <= by_chance / 100)).tolist():
            if j != i and j not in sources and j not in sources.values():
                sources[j] = i
    return sources


def _find_equations(x: np.ndarray, wanted: np.ndarray, steps: np.ndarray, ordinary: np.ndarray) -> list[np.ndarray]:
    """Weights for the columns, and a constant, whose sum is zero in many rows."""
    numbers = np.flatnonzero(wanted & ((abs(np.diff(x, axis=0)) > 0).sum(0) >= 8))
    equations, unit = [], np.eye(x.shape[1] + 1)
    for position, j in enumerate(numbers.tolist()):
        earlier = numbers[:position]
        equal = ((x[:, earlier] == x[:, [j]]) & ordinary[:, [j]]).sum(0)
        by_chance = ((x[1:, earlier] == x[:-1, [j]]) & ordinary[:-1, [j]]).sum(0)
        equations += [unit[j] - unit[i] for i in earlier[equal > 4 * by_chance + 4 + len(x) / 500]]
        if len(earlier) and (equation := _fit_equation(x[:1024], j, earlier, steps[j])) is not None:
            equations.append(equation)
    return equations


def _fit_equation(x: np.ndarray, j: int, inputs: np.ndarray, step: float) -> np.ndarray | None:
    """The equation that gives column `j` from a few of the `inputs` in most rows, if there is one."""
    chosen: list[int] = []
    residual = x[:, j] - np.nanmean(x[:, j])
    centred = np.nan_to_num(x[:, inputs] - np.nanmean(x[:, inputs], 0))
    for _ in range(min(len(inputs), 12)):  # add the column that explains most of what is left
        gain = (np.nan_to_num(residual) @ centred) ** 2 / (centred**2).sum(0).clip(min=1e-300)
        chosen.append(int(gain.argmax()))
        direction = centred[:, chosen[-1]] / max(np.linalg.norm(centred[:, chosen[-1]]), 1e-300)
        centred = centred - np.outer(direction, direction @ centred)
        centred[:, chosen] = 0
        block = x[:, [*inputs[chosen], j]]
        rows = ~np.isnan(block).any(1)
        if rows.sum() < 4 * block.shape[1]:
            return None
        mean, spread = block[rows].mean(0), block[rows].std(0).clip(min=1e-300)
        scaled = (block - mean) / spread
        weights = np.linalg.lstsq(scaled[rows, :-1], scaled[rows, -1], rcond=None)[0]
        residual = (scaled[:, -1] - scaled[:, :-1] @ weights) * spread[-1]
        if spread[-1] > 3 * step and (abs(residual[rows]) <= step / 2).mean() > 0.9:
            weights = np.where(abs(weights) * spread[-1] < step / 100, 0, weights) * spread[-1] / spread[:-1]
            weights = np.where(abs(weights - weights.round()) * spread[:-1] < step / 100, weights.round(), weights)
            equation = np.zeros(x.shape[1] + 1)
            equation[inputs[chosen]], equation[j] = -weights, 1
            offset = np.median(block[rows] @ np.append(weights, -1))
            equation[-1] = offset if abs(offset) > step / 100 else 0
            return equation
    return None
