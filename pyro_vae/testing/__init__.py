"""Checks for a prior, encoder, decoder or domain of your own. Each raises an `AssertionError` that says what is wrong.

A part is given as to `VAE`: by name, as a factory or as a module. A name or factory also lets the check build
it twice, to find state that saving would lose. The checks are seeded, and work on a copy whose weights are
nudged, since many parts start as a plain Gaussian that would hide a fault.
"""

from .domains import check_domain
from .parts import check_decoder, check_encoder, check_prior

__all__ = ["check_decoder", "check_domain", "check_encoder", "check_prior"]
