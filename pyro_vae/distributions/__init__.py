"""The adapter that takes any torch or Zuko distribution into Pyro, and helpers that suit them all."""

from .adapter import support, to_pyro, unwrap
from .helpers import bound, bounds, cells_of, from_normal, is_gaussian, is_on_sphere, mean, observed
from .incomplete import Incomplete

__all__ = [
    "Incomplete",
    "bound",
    "bounds",
    "cells_of",
    "from_normal",
    "is_gaussian",
    "is_on_sphere",
    "mean",
    "observed",
    "support",
    "to_pyro",
    "unwrap",
]
