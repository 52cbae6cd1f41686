"""Counts, as of genes in single cells: AnnData, the `counts` decoder and its defaults."""

from .decoder import Counts
from .domain import CountDomain

__all__ = ["CountDomain", "Counts"]
