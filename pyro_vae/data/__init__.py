"""From whatever holds a user's rows to checked batches of tensors."""

from .opening import open_rows
from .rows import Arrays, Rows, Selection
from .schema import Batch, Schema

__all__ = ["Arrays", "Batch", "Rows", "Schema", "Selection", "open_rows"]
