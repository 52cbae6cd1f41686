"""Finding the pairs of columns of which one is never above the other, as a start and an end, or a loan and a price."""

from collections.abc import Sequence

import numpy as np

from ..columns import Column
from ..decoder.findings import Order
from ..decoder.measuring import without_fill_values

ROWS = 1000  #: how many rows are searched. What they suggest is checked on all
PARTNERS = 6  #: the most rules between a column and those before it


def find_orders(columns: Sequence[Column], x: np.ndarray) -> tuple[Order, ...]:
    """The orders that hold in all rows, and that columns drawn apart would often break."""
    units = np.array([column.kind.replace("integer", "real") for column in columns])
    numbers = {j: without_fill_values(x[:, j]) for j in np.flatnonzero(units != "category").tolist()}
    chosen = np.random.default_rng(0).permutation(len(x))[:ROWS]
    some = np.stack([numbers.get(j, x[:, j])[chosen] for j in range(len(columns))], 1)
    orders = []
    for j, values in numbers.items():
        found, gaps, by_chance = [], some[:, [j]] - some[:, :j], np.roll(some[:, [j]], 1, 0) - some[:, :j]
        for sign in (1, -1):
            likely = (units[:j] == units[j]) & ~(sign * gaps < 0).any(0) & ((sign * by_chance < 0).sum(0) >= 10)
            for i in np.flatnonzero(likely & (sign * gaps > 0).any(0)).tolist():
                gap = sign * (values - numbers[i])
                if (least := float(np.nanmin(gap))) >= 0:
                    lower, upper = (i, j)[::sign]
                    found.append(Order(lower, upper, least, float(np.nanmax(gap))))
        orders += sorted(found, key=lambda order: order.most - order.least)[:PARTNERS]
    return tuple(orders)
