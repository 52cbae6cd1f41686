"""The networks inside the built-in encoders and decoders: `net(in_shape, out_shape)`.

Every built-in one can be imported from here, also `Conv`, which the domain of images defines.
"""

from ..registry import NETS
from .base import Net as Net
from .dense import MLP as MLP
from .dense import ResMLP as ResMLP
from .steps import Steps as Steps

__getattr__, __dir__ = NETS.catalogue()
