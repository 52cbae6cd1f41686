"""From whatever holds a user's rows to checked batches of tensors."""

from .layout import Batch, Layout
from .opening import open_rows
from .rows import Arrays, Rows, Selection

__all__ = ["Arrays", "Batch", "Layout", "Rows", "Selection", "open_rows"]
