"""The cells of a row that are missing, given those that are not.

A coupled decoder finds them itself. For any other, draws of z are weighed (Mattei and Frellsen, 2019).
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..data import Batch
from ..distributions import is_nominal, level_probabilities
from ..runtime import first_tensor
from .estimates import check_supports
from .tracer import Tracer, data_mean
from .traces import Run, Site

PILOT, REACH = 4, 20  #: the prior's draws can count if one of so many weighs within so many nats of the guide's best


def estimate(tracer: Tracer, batch: Batch, samples: int) -> Tensor:
    """An estimate of every cell: its posterior mean, a code's posterior mode, or the decoder's own best guess."""
    if tracer.structure.coupled:
        return _at_embedding(tracer, batch).best_guess(batch.x)
    likelihood = _at_embedding(tracer, batch.pick(slice(1)))
    if not is_nominal(likelihood):
        return _posterior_mean(tracer, batch, samples, data_mean).reshape(batch.x.shape)
    if (probs := level_probabilities(likelihood)) is None:  # the commonest of many draws
        return complete(tracer, batch, samples, 1000).mode(0).values
    levels = probs.shape[-1]

    def of_levels(site: Site) -> Tensor:
        found = level_probabilities(site["fn"])
        assert found is not None
        return found.expand(*site["fn"].shape(), levels).flatten(-2)

    def modes(rows: Batch) -> Tensor:
        return _posterior_mean(tracer, rows, samples, of_levels, levels).reshape(*rows.x.shape, levels).argmax(-1)

    return torch.cat(list(tracer.on_device(batch, modes, samples * levels)))


def complete(tracer: Tracer, batch: Batch, samples: int, draws: int) -> Tensor:
    """Copies of the rows with their NaN cells drawn, of shape `(draws, rows, ...)`, on the CPU."""
    rows, pieces = len(batch.x), []
    latents = {} if tracer.structure.coupled else _posterior_draws(tracer, batch, samples, draws)
    most = max(1, tracer.drawing_capacity // rows)
    for start in range(0, draws, most):
        copies = batch.pick(torch.arange(min(most, draws - start) * rows) % rows)
        if tracer.structure.coupled:
            pieces.append(_at_embedding(tracer, copies).complete(copies.x).cpu())
        else:
            site = tracer.data_site_at(
                {name: z[start : start + most].flatten(0, 1) for name, z in latents.items()}, copies
            )
            pieces.append(tracer.structure.plates.flat_rows(site, site["fn"].sample(), len(copies.x)).cpu())
    return torch.cat([piece.reshape(-1, *batch.x.shape) for piece in pieces])


def _at_embedding(tracer: Tracer, batch: Batch) -> Any:
    return tracer.data_site_at(tracer.structure.split(tracer.embed(batch)), batch)["fn"]


def _weighed_runs(tracer: Tracer, batch: Batch, samples: int, size: int = 1) -> Iterator[tuple[Run, Tensor]]:
    """Runs with their log importance weights: the guide's and, where they can count, as many of the prior's.

    If little of a row is known, its posterior is nearly the prior, whose shape a simple guide cannot take.
    """
    best = first_tensor(tracer.model).new_full((len(batch.x),), -math.inf)
    for run in tracer.runs(batch, samples, size=size):
        check_supports(tracer, run)
        log_weights = run.likelihood() - run.total_kl()
        best = torch.maximum(best, log_weights.amax(0))
        yield run, log_weights
    try:
        pilot = torch.cat([run.likelihood() for run in tracer.prior_runs(batch, min(samples, PILOT), size)])
    except NotImplementedError:  # the prior cannot draw
        return
    if (pilot > best - REACH).any():
        yield from ((run, run.likelihood()) for run in tracer.prior_runs(batch, samples, size))


def _posterior_draws(tracer: Tracer, batch: Batch, samples: int, count: int) -> dict[str, Tensor]:
    """`count` values of each latent site for each row, chosen among draws by their importance weights."""
    values: dict[str, list[Tensor]] = {}
    log_weights = []
    for run, weights in _weighed_runs(tracer, batch, samples):
        log_weights.append(weights)
        for name, site in run.drawn().items():
            values.setdefault(name, []).append(run.by_row(site, site["value"], event=True).to(log_weights[0].dtype))
    running = torch.cat(log_weights).softmax(0).T.cumsum(1)
    # Evenly spaced points, in a random order, repeat fewer draws than independent ones would.
    places = torch.rand(len(running), count, device=running.device).argsort(1)
    chosen = torch.searchsorted(running, (places + torch.rand_like(running[:, :1])) / count).clamp(
        max=running.shape[1] - 1
    )
    return {name: torch.cat(pieces).take_along_dim(chosen.T[..., None], 0) for name, pieces in values.items()}


def _posterior_mean(
    tracer: Tracer, batch: Batch, samples: int, value_at: Callable[[Site], Tensor], size: int = 1
) -> Tensor:
    """E[a value at the data's site | the observed cells], flat for each row, by self-normalised importance sampling.

    The value has `size` numbers for each cell.
    """
    anchor = first_tensor(tracer.model)
    mass_so_far, expected = anchor.new_full((len(batch.x), 1), -math.inf), anchor.new_zeros(())
    for run, weights in _weighed_runs(tracer, batch, samples, size):
        log_weights = weights[..., None]
        site = run.model[tracer.data_site()]
        means = run.by_row(site, value_at(site), event=True)
        # Weights that miss one by a rounding error would move a column with a large offset.
        average = (log_weights.to(means.dtype).softmax(0) * means).sum(0)
        mass = log_weights.logsumexp(0)
        mass_so_far = torch.logaddexp(mass_so_far, mass)
        expected = expected + (mass - mass_so_far).exp() * (average - expected)
    return expected
