"""The built-in kinds of data. Each is a `Domain`, with the parts that only it needs. The core imports none of them."""

# `from_data` asks them from the last to the first, and plain arrays take whatever is left.
from . import arrays

# isort: split
from . import images

# isort: split
from . import tables

# isort: split
from . import counts

# isort: split
from . import series

# isort: split
from . import tokens

__all__ = ["arrays", "counts", "images", "series", "tables", "tokens"]
