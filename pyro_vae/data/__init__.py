"""From whatever holds a user's rows to checked batches of tensors."""

from .batch import Batch
from .containers import Named
from .domain import Display, Domain, register_domain
from .opening import open_rows
from .ragged import Ragged
from .rows import Arrays, Indexed, Rows, Selection
from .schema import Schema

__all__ = [
    "Arrays",
    "Batch",
    "Display",
    "Domain",
    "Indexed",
    "Named",
    "Ragged",
    "Rows",
    "Schema",
    "Selection",
    "open_rows",
    "register_domain",
]
