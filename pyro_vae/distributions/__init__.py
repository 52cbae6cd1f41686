"""The adapter that takes any torch or Zuko distribution into Pyro, and helpers that suit them all."""

from .adapter import support, to_pyro, unwrap
from .helpers import bound, bounds, from_normal, is_gaussian, mean, observed

__all__ = ["bound", "bounds", "from_normal", "is_gaussian", "mean", "observed", "support", "to_pyro", "unwrap"]
