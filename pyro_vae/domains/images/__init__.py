"""Images: how people hold them, the `pixels` decoder, the `pyramid` prior and the defaults for photographs."""

from .domain import ImageDomain
from .pixels import Pixels
from .pyramid import Pyramid
from .reading import read_photo

__all__ = ["ImageDomain", "Pixels", "Pyramid", "read_photo"]
