"""Counts, as of genes in single cells: AnnData, the decoders for counts, and the defaults."""

from .decoder import Counts
from .domain import CountDomain
from .poisson import NegativeBinomial, Poisson

__all__ = ["CountDomain", "Counts", "NegativeBinomial", "Poisson"]
