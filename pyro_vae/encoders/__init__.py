"""Encoders q(z|x): `encoder(shape, latent)` builds a module that maps rows to a distribution."""

from .gaussian import Diagonal, Full
from .iaf import IAF

__all__ = ["IAF", "Diagonal", "Full"]
