"""Encoders q(z|x): `encoder(shape, latent)` builds a module that maps rows to a distribution."""

from ..registry import ENCODERS
from .gaussian import Diagonal, Full
from .iaf import IAF

ENCODERS.mark_built_in()

__all__ = ["IAF", "Diagonal", "Full"]
