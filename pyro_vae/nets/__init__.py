"""The networks inside the built-in encoders and decoders: `net(in_shape, out_shape)`."""

from .base import Net
from .conv import Conv
from .dense import MLP, ResMLP

__all__ = ["MLP", "Conv", "Net", "ResMLP"]
