"""The adapter that takes any torch or Zuko distribution into Pyro, and helpers that suit them all."""

from .adapter import support, to_pyro, unwrap
from .grids import flattened
from .helpers import (
    all_within,
    bound,
    bounds,
    cells_of,
    from_normal,
    is_gaussian,
    is_nominal,
    is_on_sphere,
    level_probabilities,
    mean,
    observed,
    point_estimate,
    to_normal,
)
from .incomplete import Incomplete, SelfCompleting

__all__ = [
    "Incomplete",
    "SelfCompleting",
    "all_within",
    "bound",
    "bounds",
    "cells_of",
    "flattened",
    "from_normal",
    "is_gaussian",
    "is_nominal",
    "is_on_sphere",
    "level_probabilities",
    "mean",
    "observed",
    "point_estimate",
    "support",
    "to_normal",
    "to_pyro",
    "unwrap",
]
