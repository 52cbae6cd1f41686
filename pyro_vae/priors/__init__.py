"""Priors p(z): `prior(latent)` builds a module, and calling that returns the distribution.

Every built-in one can be imported from here, also `Pyramid`, which the domain of images defines.
"""

from ..registry import PRIORS
from .normal import Normal as Normal  # first, since the registry lists names in the order of these imports

# isort: split
from .autoregressive import MAF as MAF
from .autoregressive import NSF as NSF
from .mixtures import Mixture as Mixture
from .mixtures import Vamp as Vamp

# isort: split
from .flow_matching import FlowMatching as FlowMatching

__getattr__, __dir__ = PRIORS.catalogue()
