"""New rows in which some cells have given values, or that pass a test. Both agree with filtering a large sample."""

import math
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data import Batch
from ..runtime import first_tensor, warn
from .tracer import Tracer

ENOUGH = 30  #: the effective number of draws from which even a single row is chosen
ROUND = 2**17  #: how many rows are drawn before any is thrown away, unless more are wanted
PATIENCE = 1_000_000  #: how many rows are drawn in search of a rare kind
REQUESTS = 256  #: how many different requests are served side by side


def passing(draw: Callable[[Tensor], Any], test: Callable[[Any], Any], count: int) -> Any:
    """`count` rows that pass the `test`. `draw` gives a new row for each of the positions that it gets."""
    waiting, places = torch.arange(count), []
    rows: list[Any] = []
    tries, in_vain = 1, 0
    while len(waiting):
        drawn = draw(waiting.repeat(tries))
        passed = _verdicts(test(drawn), len(drawn)).reshape(tries, -1)
        found, first = passed.max(0)
        chosen = first[found] * len(waiting) + found.nonzero()[:, 0]
        rows.append(drawn[chosen] if isinstance(drawn, Tensor) else [drawn[k] for k in chosen.tolist()])
        places.append(waiting[found])
        waiting, in_vain = waiting[~found], 0 if found.any() else in_vain + len(drawn)
        if in_vain >= PATIENCE:
            raise ValueError(
                f"where was true for none of {in_vain:,} rows, so the model next to never draws such a row"
            )
        tries = max(1, min(2 * passed.numel() // max(1, int(passed.sum())), ROUND // max(1, len(waiting))))
    order = torch.cat(places).argsort()
    if isinstance(drawn, Tensor):
        return torch.cat(rows)[order]
    return list(map(list(chain(*rows)).__getitem__, order.tolist()))  # ragged rows come as lists


def _verdicts(answer: Any, count: int) -> Tensor:
    """What a user's test said. A comparison with a hole, which some libraries leave open, counts as false."""
    verdicts = np.asarray(answer)
    if verdicts.dtype == object:
        verdicts = np.vectorize(lambda value: value is True or value is np.True_, [bool])(verdicts)
    if verdicts.dtype != bool or verdicts.shape != (count,):
        raise ValueError(
            f"where must give True or False for each of the {count} rows that it gets, "
            f"but gave {verdicts.dtype} of the shape {verdicts.shape}"
        )
    return torch.tensor(verdicts)


def weighed_rows(tracer: Tracer, wanted: Batch, given: Tensor, count: int) -> Tensor:
    """`count` rows from a coupled decoder, whose `given` cells are as in `wanted`, which has one row or `count`.

    Rows are drawn as usual, but with the given cells set, and each is weighed by the probability of those cells.
    """
    asked = wanted.x[:, given].nan_to_num(math.inf)
    if wanted.y is not None:
        asked = torch.cat([asked, wanted.y.reshape(len(asked), -1).to(asked)], 1)
    request = asked.unique(dim=0, return_inverse=True)[1]
    distinct = wanted.pick(request.new_zeros(int(request.max()) + 1).scatter(0, request, torch.arange(len(request))))
    request = request.expand(count)
    sizes, patience = request.bincount(), PATIENCE // len(distinct.x)
    blocks = [slice(start, start + REQUESTS) for start in range(0, len(sizes), REQUESTS)]
    rows = torch.cat([_serve(tracer, distinct.pick(block), given, sizes[block], patience) for block in blocks])
    return rows[request.argsort(stable=True).argsort()]


def _serve(tracer: Tracer, requests: Batch, given: Tensor, sizes: Tensor, patience: int) -> Tensor:
    """So many rows for each request in turn, by priority sampling (Duffield, Lund and Thorup, 2007).

    A draw's priority is its weight over a uniform number, and the highest are kept. The next highest is the threshold.
    Each kept draw stands for its weight or the threshold, whichever is more, so only the heaviest can repeat.
    """
    tried, least = torch.zeros_like(sizes), 2 * (sizes + ENOUGH)
    total, squares, largest = torch.zeros(3, len(sizes), dtype=torch.float64)
    rows, weights, priorities, owners = requests.x[:0].double(), total[:0], total[:0], sizes[:0]
    waiting = torch.ones_like(sizes, dtype=torch.bool)
    while waiting.any():
        more = torch.maximum(least, tried.clamp(max=ROUND // int(waiting.sum()))) * waiting
        owner = torch.repeat_interleave(more)
        new, weight = _propose(tracer, requests, owner, given)
        tried += more
        total.index_add_(0, owner, weight)
        squares.index_add_(0, owner, weight**2)
        largest.scatter_reduce_(0, owner, weight, "amax")

        rows, weights, owners = torch.cat([rows, new]), torch.cat([weights, weight]), torch.cat([owners, owner])
        priorities = torch.cat([priorities, weight / (1 - torch.rand_like(weight))])
        order = priorities.argsort(descending=True)
        order = order[owners[order].argsort(stable=True)]
        rank = torch.arange(len(order)) - torch.searchsorted(owners[order], owners[order])
        kept = order[rank <= sizes[owners[order]]]
        rows, weights, priorities, owners = rows[kept], weights[kept], priorities[kept], owners[kept]

        effective = (total**2 / squares).nan_to_num(0, 0)
        served = ((largest * sizes <= total) & (effective >= ENOUGH)) | (effective >= 3 * sizes + ENOUGH)
        waiting = ~served & (tried < (50 * least).clamp(min=patience))
        if (effective[~waiting] < 1).any() or ((total == 0) & (tried >= 10_000)).any():
            raise ValueError("the model does not draw the given values together")
    if (scarce := effective < sizes.clamp(min=ENOUGH / 3)).any():
        warn(f"the given values are so rare that their rows rest on about {effective[scarce].min():.0f} draws")

    chosen = []
    for start, size in zip(((sizes + 1).cumsum(0) - sizes - 1).tolist(), sizes.tolist(), strict=True):
        running = weights[start : start + size].clamp(min=priorities[start + size]).cumsum(0)
        points = (torch.randperm(size) + torch.rand((), dtype=torch.float64).clamp(1e-6, 1 - 1e-6).reshape(1)) / size
        chosen.append(start + torch.searchsorted(running, points * running[-1]))
    return rows[torch.cat(chosen)]


def _propose(tracer: Tracer, requests: Batch, owner: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """A row and its weight for each of the requests that `owner` lists."""

    def compute(piece: slice) -> Tensor:
        batch = requests.pick(owner[piece]).to(first_tensor(tracer.model).device)
        latents = tracer.structure.split(tracer.prior_draws(len(batch.x), batch.y))
        rows, log_weights = tracer.data_site_at(latents, batch)["fn"].draw_given(batch.x, given.to(batch.x.device))
        return torch.cat([rows.double(), log_weights.double().exp()[:, None]], 1)

    found = torch.cat(list(tracer.in_pieces(len(owner), lambda: tracer.drawing_capacity, compute)))
    return found[:, :-1], found[:, -1]
