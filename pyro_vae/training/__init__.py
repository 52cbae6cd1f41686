"""Training: a `Request` becomes a `Plan`, which a `Loop` carries out by the steps of a `Trainer`."""

from .history import History
from .request import Request
from .step import Trainer

__all__ = ["History", "Request", "Trainer"]
