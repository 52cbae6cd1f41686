"""Decoders p(x|z): `decoder(latent, shape)` builds a module that maps latents to a distribution.

Every built-in one can be imported from here, also those that a domain defines, such as `Table`.
"""

from ..registry import DECODERS
from .bernoulli import Bernoulli as Bernoulli
from .bernoulli import ContinuousBernoulli as ContinuousBernoulli
from .categorical import Categorical as Categorical
from .gaussian import Gaussian as Gaussian

__getattr__, __dir__ = DECODERS.catalogue()
