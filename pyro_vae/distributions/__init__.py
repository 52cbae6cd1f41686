"""The adapter that takes any torch or Zuko distribution into Pyro, and helpers that suit them all."""

from .adapter import support, to_pyro
from .helpers import bound, from_normal, is_flow, mean, observed

__all__ = ["bound", "from_normal", "is_flow", "mean", "observed", "support", "to_pyro"]
