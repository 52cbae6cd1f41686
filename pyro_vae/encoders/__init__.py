"""Encoders q(z|x): `encoder(shape, latent)` builds a module that maps rows to a distribution.

Every built-in one can be imported from here, also `Outlined`, which the domain of images defines.
"""

from ..registry import ENCODERS
from .gaussian import Diagonal as Diagonal
from .gaussian import Full as Full
from .iaf import IAF as IAF

__getattr__, __dir__ = ENCODERS.catalogue()
