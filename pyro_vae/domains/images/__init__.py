"""Images: how people hold them, the parts `pixels`, `pyramid` and `conv`, and the defaults for photographs."""

from .conv import Conv
from .domain import ImageDomain
from .pixels import Pixels
from .pyramid import Pyramid
from .reading import read_photo

__all__ = ["Conv", "ImageDomain", "Pixels", "Pyramid", "read_photo"]
