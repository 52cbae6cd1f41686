"""Images: how people hold them, the parts `pixels`, `outlined`, `pyramid` and `conv`, and the defaults."""

from .conv import Conv
from .domain import ImageDomain
from .outlined import Outlined
from .pixels import Pixels
from .pyramid import Pyramid
from .reading import read_photo

__all__ = ["Conv", "ImageDomain", "Outlined", "Pixels", "Pyramid", "read_photo"]
