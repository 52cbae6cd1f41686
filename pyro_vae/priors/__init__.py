"""Priors p(z): `prior(latent)` builds a module, and calling that returns the distribution."""

from ..registry import PRIORS
from .normal import Normal  # first, since the registry lists names in the order of these imports

# isort: split
from .autoregressive import MAF, NSF
from .mixtures import Mixture, Vamp

# isort: split
from .flow_matching import FlowMatching
from .pyramid import Pyramid

PRIORS.mark_built_in()

__all__ = ["MAF", "NSF", "FlowMatching", "Mixture", "Normal", "Pyramid", "Vamp"]
