"""Tables: the reading of frames, the kinds of their columns, and the `table` decoder."""

from .auditing import Audit, audit
from .columns import Column
from .decoder import Table
from .domain import TableDomain

__all__ = ["Audit", "Column", "Table", "TableDomain", "audit"]
