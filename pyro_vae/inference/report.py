"""The result of `VAE.evaluate`."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .structure import Structure

TITLES = {"elbo": "ELBO", "log_likelihood": "log-likelihood", "reconstruction": "reconstruction", "kl": "KL"}


@dataclass(frozen=True, repr=False)
class Report:
    """What `VAE.evaluate` measured: means over the rows in nats, each with its standard error, such as `elbo_se`.

    Under a prior without a density, every figure that needs one is None.

    Attributes:
        elbo: The evidence lower bound.
        log_likelihood: Importance-sampled, so on average a lower bound that tightens with `samples`.
        reconstruction: The expected log p(x|z), with any other observed sites and factors.
        kl: The KL term.
        active_units: How many latents have over a tenth of their variance between the rows.
        latent: The length of an embedding.
        rows: The number of rows.
        samples: The draws for each.
        kl_by_site: Each latent site's share of `kl`.
        kl_by_latent: Each latent's share, where prior and posterior both have independent latents, or else None.
        bits_per_dim: The −ELBO in bits over the number of observed cells, for a discrete decoder such as `pixels`.
    """

    elbo: float | None
    elbo_se: float | None
    log_likelihood: float | None
    log_likelihood_se: float | None
    reconstruction: float
    reconstruction_se: float
    kl: float | None
    kl_se: float | None
    active_units: int
    latent: int
    rows: int
    samples: int
    kl_by_site: dict[str, float] | None = field(default=None, hash=False)
    kl_by_latent: tuple[float, ...] | None = None
    bits_per_dim: float | None = None

    def __repr__(self) -> str:
        lines = [f"{self.rows:,} rows, {self.samples:,} draws each; nats per row ± standard error"]
        for name, title in TITLES.items():
            value, error = getattr(self, name), getattr(self, name + "_se")
            lines.append(
                f"{title:<15}" + ("the prior has no density" if value is None else f"{value:>10.2f} ± {error:.2f}")
            )
        if self.kl_by_site and len(self.kl_by_site) > 1:
            lines += [f"  {name:<13}{kl:>10.2f}" for name, kl in self.kl_by_site.items()]
        if self.bits_per_dim is not None:
            lines.append(f"{'bits per dim':<15}{self.bits_per_dim:>10.3f}")
        collapsed = ": the posterior has collapsed" if self.rows > 1 and not self.active_units else ""
        return "\n".join([*lines, f"{'active units':<15}{self.active_units:>10} of {self.latent}{collapsed}"])


def make_report(structure: Structure, table: Tensor, samples: int, active_units: int, cells: int) -> Report:
    """The report on a table of `labels.estimates`, which are split if the structure allows it.

    `cells` counts the discrete values in all rows.
    """
    table, rows = table.double(), len(table)
    log_likelihood, reconstruction, kls = table[:, 0], table[:, 1], table[:, 2:-1]
    columns = {"reconstruction": reconstruction}
    figures: dict[str, Any] = dict.fromkeys(name + suffix for name in TITLES for suffix in ("", "_se"))
    if structure.has_bound:
        kl, means = table[:, 2:].sum(1), kls.mean(0, keepdim=True)
        # Between true densities, the chance that the draws' log q − log p sum to less than −t is at most exp(−t).
        has_factors = len(structure.sites[0]) > len(structure.latents)
        if kl.sum() * samples < -20 and kl.mean() < -1e-3 and not has_factors:
            raise ValueError(
                f"the KL term is {kl.mean():.3g}, which it cannot be between true densities on one support: "
                "try the parts with testing.check_prior and testing.check_encoder"
            )
        columns |= {"elbo": reconstruction - kl, "log_likelihood": log_likelihood, "kl": kl}
        by_site = structure.split(means) if structure.splits else dict(zip(structure.sites[0], means.T, strict=True))
        figures["kl_by_site"] = {name: float(share.sum()) for name, share in by_site.items()}
        if table[:, -1].any():
            figures["kl_by_site"]["label"] = float(table[:, -1].mean())
        figures["bits_per_dim"] = -float(columns["elbo"].sum()) / (cells * math.log(2)) if cells else None
        figures["kl_by_latent"] = tuple(means[0].tolist()) if structure.splits else None
    for name, column in columns.items():
        figures[name] = float(column.mean())
        figures[name + "_se"] = float(column.std()) / math.sqrt(rows) if rows > 1 else math.nan
    return Report(**figures, active_units=active_units, latent=structure.size, rows=rows, samples=samples)
