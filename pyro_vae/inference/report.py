"""The result of `VAE.evaluate`."""

from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class Report:
    """What `VAE.evaluate` measured: means over the rows in nats, each with its standard error."""

    elbo: float
    elbo_se: float
    log_likelihood: float  #: importance-sampled, so on average a lower bound that tightens with `samples`
    log_likelihood_se: float
    reconstruction: float  #: the expected log p(x|z)
    reconstruction_se: float
    kl: float
    kl_se: float
    active_units: int  #: the latents with over a tenth of their variance between the rows
    latent: int  #: the length of an embedding
    rows: int
    samples: int
    kl_by_site: dict[str, float] = field(default_factory=dict, hash=False)  #: each latent site's share of `kl`

    def __repr__(self) -> str:
        names = {"elbo": "ELBO", "log_likelihood": "log-likelihood", "reconstruction": "reconstruction", "kl": "KL"}
        collapsed = self.rows > 1 and not self.active_units
        return "\n".join(
            [
                f"{self.rows:,} rows, {self.samples:,} draws each; nats per row ± standard error",
                *(
                    f"{text:<15}{getattr(self, key):>10.2f} ± {getattr(self, key + '_se'):.2f}"
                    for key, text in names.items()
                ),
                *(f"  {name:<13}{kl:>10.2f}" for name, kl in self.kl_by_site.items() if len(self.kl_by_site) > 1),
                f"{'active units':<15}{self.active_units:>10} of {self.latent}"
                + (": the posterior has collapsed" if collapsed else ""),
            ]
        )
