"""Files that are whole or absent, and hold no pickle."""

from .container import FORMAT, checksum, encode, read
from .packing import is_plain, pack, unpack
from .writing import PathLike, sweep, write

__all__ = ["FORMAT", "PathLike", "checksum", "encode", "is_plain", "pack", "read", "sweep", "unpack", "write"]
