"""Decoders p(x|z): `decoder(latent, shape)` builds a module that maps latents to a distribution.

Every built-in one can be imported from here, also `Table`, `Pixels` and `Counts`, which their domains define.
"""

from ..registry import DECODERS
from .bernoulli import Bernoulli as Bernoulli
from .bernoulli import ContinuousBernoulli as ContinuousBernoulli
from .categorical import Categorical as Categorical
from .gaussian import Gaussian as Gaussian
from .poisson import NegativeBinomial as NegativeBinomial
from .poisson import Poisson as Poisson

__getattr__, __dir__ = DECODERS.catalogue()
