"""The decoder for tables, whose columns are numbers of any kind or categories, and depend on each other."""

from .part import Table

__all__ = ["Table"]
