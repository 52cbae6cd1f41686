"""Importance-sampled estimates for each row of a batch, and the checks that keep them honest."""

import math
from collections.abc import Callable

import torch
from torch import Size, Tensor
from torch.distributions import Normal, constraints

from ..data import Batch
from ..distributions import support, unwrap
from ..parts.sites import is_data
from ..runtime import first_tensor, on_its_device, seeded
from .tracer import Tracer
from .traces import Run, total

ACTIVE = 0.1  #: a latent is active if more than this share of its variance lies between the rows
ACTIVITY_DRAWS = 32


def estimates(
    tracer: Tracer,
    batch: Batch,
    samples: int,
    *,
    split: bool = False,
    noise: Tensor | None = None,
    kl: Callable[[Run], Tensor] | None = None,
) -> Tensor:
    """For each row: the estimate of log p(x), the reconstruction term, and the KL term of each of the guide's sites.

    With `split`, the KL terms are those of single latents. `noise` is that of `Tracer.runs`. `kl` gives a run's one
    KL term, in place of its sites'.
    """
    log_mass, sums = [], []
    for run in tracer.runs(batch, samples, noise):
        check_supports(tracer, run)
        likelihood = run.likelihood()[..., None]
        each = [kl(run)] if kl else [run.kl(name, split=split) for name in tracer.structure.sites[0]]
        terms = torch.cat(list(map(torch.atleast_3d, each)), 2)
        log_mass.append((likelihood - terms.sum(2, keepdim=True)).logsumexp(0))
        sums.append(torch.cat([likelihood.sum(0), terms.sum(0)], 1))
    return torch.cat([torch.stack(log_mass).logsumexp(0) - math.log(samples), total(sums) / samples], 1)


def activity(tracer: Tracer, batch: Batch) -> Tensor:
    """The share of each latent's variance that lies between the rows, which its scale does not affect."""
    pieces = tracer.on_device(batch, lambda rows: tracer.posterior_draws(rows, ACTIVITY_DRAWS), ACTIVITY_DRAWS)
    z = torch.cat(list(pieces), 1)
    within = z.var(0).mean(0)
    # The noise of the draws spreads their means too.
    between = z.mean(0).var(0) - within / ACTIVITY_DRAWS if len(batch.x) > 1 else torch.zeros_like(within)
    return (between / (between + within)).nan_to_num(0)


def active_units(tracer: Tracer, batch: Batch) -> int:
    return int((activity(tracer, batch) > ACTIVE).sum())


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


def check_rows_apart(tracer: Tracer, batch: Batch) -> None:
    """Raise an error if the first row's density, at fixed latents, changes with the other rows of its batch."""
    tracer.require_elbo()
    device = first_tensor(tracer.model).device
    batch = batch.pick(torch.arange(7) % len(batch.x)).to(device)

    def first_row(rows: list[int], seed: int = 0) -> dict[str, Tensor]:
        with seeded(seed, device):
            run = tracer.run_at({name: z[rows] for name, z in latents.items()}, batch.pick(rows))
            factors = [site for site in run.guide.values() if site["is_observed"]]
            return {site["name"]: run.density(site)[0, 0] for site in (*run.model.values(), *factors)}

    def differ(a: Tensor, b: Tensor) -> bool:
        return not torch.allclose(a, b, max(1e-3, 16 * torch.finfo(a.dtype).eps), 0.01, equal_nan=True)

    with on_its_device(tracer.model):
        with seeded(0, device):
            run = tracer.run(batch)
        latents = {name: run.by_row(site, site["value"], event=True)[0] for name, site in run.drawn().items()}
        usual, again = first_row([0, 1, 2, 3]), first_row([0, 1, 2, 3], seed=1)
        among_others, alone = first_row([0, 4, 5, 6]), first_row([0])
    for name, density in usual.items():
        # A term that is random draws other noise in a batch of another size, which proves nothing.
        if differ(density, among_others[name]) or (differ(density, alone[name]) and not differ(density, again[name])):
            raise ValueError(
                f"at the site {name!r} a row's score depends on the other rows of its batch, so no row has a "
                "likelihood of its own. Keep a term over the whole batch, such as an MMD, out of the model: train "
                "with fit(penalty=...)"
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
