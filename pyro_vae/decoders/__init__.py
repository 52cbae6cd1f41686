"""Decoders p(x|z): `decoder(latent, shape)` builds a module that maps latents to a distribution."""

from ..registry import DECODERS
from .bernoulli import Bernoulli, ContinuousBernoulli
from .categorical import Categorical
from .counts import Counts, NegativeBinomial, Poisson
from .gaussian import Gaussian
from .pixels import Pixels
from .table import Table

DECODERS.mark_built_in()

__all__ = [
    "Bernoulli",
    "Categorical",
    "ContinuousBernoulli",
    "Counts",
    "Gaussian",
    "NegativeBinomial",
    "Pixels",
    "Poisson",
    "Table",
]
