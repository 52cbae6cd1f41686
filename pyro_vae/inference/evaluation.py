"""Everything that is asked of a trained model: likelihoods, embeddings, reconstructions and draws."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ..backends.kernels import FastProducts
from ..data import Batch, Rows, open_rows
from ..data.containers import as_array, take
from ..data.schema import bounds
from ..distributions import mean, support
from ..limits import integer
from ..progress import Bar
from ..runtime import first_tensor, running
from .report import Report
from .tracing import Tracer

if TYPE_CHECKING:
    from ..vae import VAE

ACTIVE = 0.01  #: a latent is active if its posterior mean varies more than this (Burda and others, 2016)


@contextmanager
def evaluating(vae: "VAE") -> Iterator[torch.device]:
    """Eval mode, no gradients and no bf16. Gives the model's device."""
    with running(vae):
        yield first_tensor(vae).device


def capacity(vae: "VAE") -> int:
    """How many rows, or draws, one pass takes: enough to be fast, and a fixed amount of memory."""
    return max(1, (2**21 if first_tensor(vae).is_cpu else 2**25) // vae._width)


def rows_of(vae: "VAE", data: Any, *, scored: bool = True, columns: dict[str, list[str]] | None = None) -> Rows:
    """The data's rows. Unless they are to be scored, they may be means, which lie between a decoder's values."""
    with evaluating(vae) as device:
        z = first_tensor(vae).new_zeros(1, vae.latent)
        width = vae.classes or vae.context
        values = support(vae._decode(z, z.new_zeros(1, width) if width else None))
    low, high = (-math.inf, math.inf) if device.type == "meta" else bounds(values)
    if values.is_discrete and not scored:
        values = constraints.interval(low, high)
    elif any(isinstance(limit, Tensor) for limit in vars(values).values()):
        values = constraints.nonnegative_integer if values.is_discrete else constraints.real  # they depend on z
    return open_rows(data, replace(vae._schema, support=values, columns=columns or vae._schema.columns))


def per_row(vae: "VAE", rows: Rows, compute: Callable[[Batch], Tensor], size: int | None = None) -> Tensor:
    """`compute` of each batch, joined on the CPU."""
    with evaluating(vae) as device:
        pieces = (_fast(compute, batch.to(device)) for batch in rows.batches(size or capacity(vae)))
        return torch.cat([piece.cpu() for piece in pieces]) if rows.index is None else _fill(pieces, len(rows))


def _fast(compute: Callable[..., Tensor], *arguments: Any) -> Tensor:
    with FastProducts():
        return compute(*arguments)


def _fill(pieces: Iterable[Tensor], total: int) -> Tensor:
    """Join tensors without holding them twice."""
    joined, start = torch.empty(0), 0
    for piece in pieces:
        if not start:
            joined = piece.new_empty(total, *piece.shape[1:], device="cpu")
        if start + len(piece) <= total:
            joined[start : start + len(piece)] = piece
        start += len(piece)
    if start != total:
        raise ValueError(f"{total} items gave {start} rows: a collate_fn must keep one row for each item")
    return joined


def estimates(vae: "VAE", batch: Batch, samples: int) -> Tensor:
    """For each row: the estimate of log p(x), the reconstruction term and the KL term."""
    most = capacity(vae)
    sums = first_tensor(vae).new_zeros(len(batch.x), 3)
    sums[:, 0] = -math.inf
    for start in range(0, samples, most):
        terms = Tracer(min(most, samples - start)).terms(vae.model, vae.guide, *batch)
        kl = terms.posterior - terms.prior
        sums[:, 0] = torch.logaddexp(sums[:, 0], (terms.likelihood - kl).logsumexp(0) - math.log(samples))
        sums[:, 1] += terms.likelihood.sum(0) / samples
        sums[:, 2] += kl.sum(0) / samples
    return sums


def _by_draws(vae: "VAE", data: Any, samples: int, compute: Callable[[Batch], Tensor]) -> Tensor:
    return per_row(vae, rows_of(vae, data), compute, max(1, capacity(vae) // integer("samples", samples)))


def log_prob(vae: "VAE", data: Any, samples: int) -> Tensor:
    return _by_draws(vae, data, samples, lambda batch: estimates(vae, batch, samples)[:, 0])


def evaluate(vae: "VAE", data: Any, samples: int) -> Report:
    def measure(batch: Batch) -> Tensor:
        return torch.cat([estimates(vae, batch, samples), embedding(vae, batch)], 1)

    table = _by_draws(vae, data, samples, measure)
    log_likelihood, reconstruction, kl = table[:, :3].double().T
    count = len(table)
    figures = [
        figure
        for column in (reconstruction - kl, log_likelihood, reconstruction, kl)
        for figure in (float(column.mean()), float(column.std()) / math.sqrt(count) if count > 1 else math.nan)
    ]
    return Report(*figures, active_units(table[:, 3:]), vae.latent, count, samples)  # type: ignore[call-arg, arg-type]


def active_units(z: Tensor) -> int:
    return int((z.var(0, correction=0) > ACTIVE).sum())


def embedding(vae: "VAE", batch: Batch) -> Tensor:
    return mean(vae._encode(batch.x, vae._vector(batch.y)))


def embed(vae: "VAE", data: Any) -> Tensor:
    return per_row(vae, rows_of(vae, data, scored=False), lambda batch: embedding(vae, batch))


def reconstruct(vae: "VAE", data: Any, sample: bool) -> Tensor:
    def compute(batch: Batch) -> Tensor:
        y = vae._vector(batch.y)
        posterior = vae._encode(batch.x, y)
        return mean(vae._decode(posterior.sample() if sample else mean(posterior), y))

    return per_row(vae, rows_of(vae, data, scored=False), compute)


def impute(vae: "VAE", data: Any, samples: int) -> Tensor:
    if not vae.missing:
        raise ValueError("impute needs a model built with missing=True")

    def compute(batch: Batch) -> Tensor:
        x = batch.x.to(torch.promote_types(batch.x.dtype, first_tensor(vae).dtype))
        holed = x.isnan().flatten(1).any(1)
        if holed.any():
            expected = _posterior_mean(vae, batch.pick(holed), samples)
            x[holed] = torch.where(x[holed].isnan(), expected.to(x.dtype), x[holed])
        return x

    return _by_draws(vae, data, samples, compute)


def _posterior_mean(vae: "VAE", batch: Batch, samples: int) -> Tensor:
    """E[x | the observed cells], by self-normalised importance sampling (Mattei and Frellsen, 2019)."""
    total, expected, most = (
        first_tensor(vae).new_full((len(batch.x),), -math.inf),
        first_tensor(vae).new_zeros(()),
        capacity(vae),
    )
    cells = [1] * len(vae.shape)
    for start in range(0, samples, most):
        terms = Tracer(min(most, samples - start)).terms(vae.model, vae.guide, *batch)
        log_weights = terms.likelihood + terms.prior - terms.posterior
        means = mean(terms.p).reshape(*log_weights.shape, *vae.shape)
        # Weights that miss one by a rounding error would move a column with a large offset.
        weights = log_weights.to(means.dtype).softmax(0).reshape(*log_weights.shape, *cells)
        mass = log_weights.logsumexp(0)
        total = torch.logaddexp(total, mass)
        expected = expected + (mass - total).exp().reshape(-1, *cells) * ((weights * means).sum(0) - expected)
    return expected


def conditions(vae: "VAE", y: Any, count: int) -> Tensor | None:
    """The decoder's second argument for `count` rows, from one label or context, or one for each row."""
    schema = vae._schema
    if not schema.conditional:
        if y is not None:
            raise ValueError("y was given, but the model is not conditional: build it with classes or context")
        return None
    if y is not None:
        y = take(as_array(y, schema.columns.get("y")))
        if y.numel() == (schema.context or 1):
            y = y.reshape(1, -1).expand(count, -1)
    y = schema.conditions(y, count)
    schema.check_conditions(y)
    return vae._vector(Batch(y).to(first_tensor(vae).device).x)


def decode(vae: "VAE", z: Tensor | int, y: Tensor | None, *, sample: bool = False) -> Tensor:
    """The decoder's mean, or a draw from it, at each of `z`, or at that many draws from the prior."""
    count = z if isinstance(z, int) else len(z)

    def compute(start: int, stop: int) -> Tensor:
        latents = vae.prior().sample(torch.Size([stop - start])) if isinstance(z, int) else z[start:stop]
        likelihood = vae._decode(latents.to(first_tensor(vae)), None if y is None else y[start:stop])
        return likelihood.sample() if sample else mean(likelihood)

    if not count:
        return first_tensor(vae).new_empty(0, *vae.shape, device="cpu")
    most = capacity(vae)
    with evaluating(vae), Bar(None, delay=2, leave=False, iterable=range(0, count, most), unit="batch") as starts:
        return _fill((_fast(compute, start, min(start + most, count)) for start in starts), count)


def interpolate(vae: "VAE", a: Any, b: Any, steps: int) -> Tensor:
    fractions = torch.linspace(0, 1, integer("steps", steps, 2))[:, None].to(first_tensor(vae))
    latents, contexts = [], []
    for name, end in {"a": a, "b": b}.items():
        rows = rows_of(vae, end, scored=False).check()
        if len(rows) != 1:
            raise ValueError(f"{name} must be one example, not {len(rows)}")
        with evaluating(vae) as device:
            batch = next(rows.read(1)).to(device)
            latents.append(embedding(vae, batch))
            contexts.append(vae._vector(batch.y))
    first, last = contexts
    y = None if first is None or last is None else first + fractions * (last - first)
    return decode(vae, latents[0].lerp(latents[1], fractions), y)
