"""Priors p(z): `prior(latent)` builds a module, and calling that returns the distribution."""

from .autoregressive import MAF, NSF
from .mixtures import Mixture, Vamp
from .normal import Normal

__all__ = ["MAF", "NSF", "Mixture", "Normal", "Vamp"]
