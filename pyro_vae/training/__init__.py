"""Training: `fit` settles a `Plan`, and a `Trainer` carries it out."""

from .history import History
from .launch import fit
from .plan import Request

__all__ = ["History", "Request", "fit"]
