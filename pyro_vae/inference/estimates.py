"""Importance-sampled estimates for each row of a batch, and the checks that keep them honest."""

import math

import torch
from torch import Size, Tensor
from torch.distributions import Normal, constraints

from ..data import Batch
from ..distributions import support, unwrap
from ..parts.sites import is_data
from ..runtime import first_tensor, seeded
from .tracer import Tracer, data_mean
from .traces import Run, total

ACTIVE = 0.1  #: a latent is active if more than this share of its variance lies between the rows
ACTIVITY_DRAWS = 32


def estimates(tracer: Tracer, batch: Batch, samples: int) -> Tensor:
    """For each row: the estimate of log p(x), the reconstruction term, and the KL term of each of the guide's sites."""
    names = tracer.structure.sites[0]
    sums = first_tensor(tracer.model).new_zeros(len(batch.x), 2 + len(names))
    sums[:, 0] = -math.inf
    for run in tracer.runs(batch, samples):
        check_supports(tracer, run)
        likelihood, kl = run.likelihood(), run.kl()
        sums[:, 0] = torch.logaddexp(sums[:, 0], (likelihood - total(kl.values())).logsumexp(0) - math.log(samples))
        sums[:, 1:] += torch.stack([likelihood, *(kl[name] for name in names)], 2).sum(0) / samples
    return sums


def posterior_mean(tracer: Tracer, batch: Batch, samples: int) -> Tensor:
    """E[x | the observed cells], by self-normalised importance sampling (Mattei and Frellsen, 2019)."""
    anchor = first_tensor(tracer.model)
    mass_so_far, expected = anchor.new_full((len(batch.x), 1), -math.inf), anchor.new_zeros(())
    for run in tracer.runs(batch, samples):
        check_supports(tracer, run)
        log_weights = (run.likelihood() - total(run.kl().values()))[..., None]
        site = run.model[tracer.data_site()]
        means = run.by_row(site, data_mean(site), len(site["fn"].event_shape))
        # Weights that miss one by a rounding error would move a column with a large offset.
        average = (log_weights.to(means.dtype).softmax(0) * means).sum(0)
        mass = log_weights.logsumexp(0)
        mass_so_far = torch.logaddexp(mass_so_far, mass)
        expected = expected + (mass - mass_so_far).exp() * (average - expected)
    return expected.reshape(batch.x.shape)


def active_units(tracer: Tracer, batch: Batch) -> int:
    """How many latents depend on the row, by an analysis of variance, which no latent's scale affects."""
    if len(batch.x) < 2:
        return 0
    size = max(1, tracer.capacity // ACTIVITY_DRAWS)
    pieces = (batch.pick(slice(start, start + size)) for start in range(0, len(batch.x), size))
    z = torch.cat([tracer.posterior_draws(piece, ACTIVITY_DRAWS) for piece in pieces], 1)
    within = z.var(0).mean(0)
    between = z.mean(0).var(0) - within / ACTIVITY_DRAWS  # less what the noise of the draws adds
    return int((between > ACTIVE * (between + within)).sum())


def check_supports(tracer: Tracer, run: Run) -> None:
    """Raise an error for a value that the model scores but cannot have. Unvalidated, it gets a false density."""
    for name, site in run.model.items():
        values = support(site["fn"])
        if name in run.guide:
            unsure = support(run.guide[name]["fn"]) is not values
        else:
            unsure = is_data(site) and not (name == tracer.structure.data_site and tracer.structure.support)
        if unsure and values is not constraints.real and site["mask"] is None:
            value = site["value"]
            if not value.isnan().any() and not values.check(value).all():
                culprit = "the posterior draws" if name in run.guide else "the data has"
                raise ValueError(
                    f"at the site {name!r} {culprit} values outside the support of the model's "
                    f"{type(unwrap(site['fn'])).__name__}, {values}: make the supports agree"
                )


def check_normalised(tracer: Tracer, batch: Batch) -> None:
    """Raise an error if the density of a real latent is sure to integrate to more than one.

    Each group of points gives an importance estimate of the integral. For a true density, the chance that their
    product exceeds exp(t) is at most exp(−t), in any dimension.
    """
    groups, size = 64, 32
    with seeded(0, batch.x.device):
        run = tracer.run(batch.pick(slice(1)))
        for name in tracer.structure.latents:
            prior = run.model[name]["fn"]
            if support(prior) is not constraints.real or support(run.guide[name]["fn"]) is not constraints.real:
                continue
            try:
                draws = prior.sample(Size([256]))
            except NotImplementedError:
                draws = torch.randn(256, *prior.shape()).to(run.guide[name]["value"])
            low, middle, high = draws.sort(0).values[[40, 128, 215]]  # a normal's mean, and one deviation each side
            cover = Normal(middle, (high - low) / 2)
            z = cover.sample(Size([groups * size]))
            inside, outside = (d.log_prob(z).reshape(groups, size, -1).sum(2) for d in (prior, cover))
            log_masses = (inside - outside).logsumexp(1) - math.log(size)
            if log_masses.sum() > 15:
                raise ValueError(
                    f"the prior at the site {name!r} is not normalised: its density integrates to at least "
                    f"exp({log_masses.mean():.2g}), so the ELBO would be no bound. See testing.check_prior"
                )
