"""Images whose axes or units differ from the model's."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from ..limits import sizes
from .containers import as_array
from .layout import Layout


@dataclass(frozen=True, repr=False)
class Images(Layout):
    """The model takes images channels-first and, if they have 8 bits, as integers.

    Attributes:
        shape: That of one image as the user holds it.
        channels_last: Its axes are height, width and channels.
        white: The value of white in an 8-bit image, 1 or 255. It is None for other images.
    """

    shape: tuple[int, ...]
    channels_last: bool
    white: int | None

    def __repr__(self) -> str:
        axes = ", channels last" if self.channels_last else ""
        return f"  images of shape {self.shape}{axes}" + (f", 8 bits from 0 to {self.white}" if self.white else "")

    def read(self, data: Any) -> Any:
        array = as_array(data)
        if array.ndim == 2 and self.channels_last:  # flat rows, or one image without its only channel
            array = array.reshape(-1, *self.shape)
        if len(self.shape) != 3:
            return array
        # Either order will do, where the shapes tell them apart.
        last = self.shape if self.channels_last else (*self.shape[1:], self.shape[0])
        if tuple(array.shape[-3:]) == last and (self.channels_last or last != self.shape):
            return array.swapaxes(-1, -2).swapaxes(-2, -3)
        return array

    def convert(self, x: Tensor) -> Tensor:
        if self.white is None:
            return x
        if self.white == 255:
            return x.float()
        levels = 255 * x.float()
        return torch.where((levels - levels.round()).abs() < 0.01, levels.round(), levels)

    def check(self, x: Tensor) -> None:
        least, largest = x.nan_to_num(0).aminmax() if self.white else (0, 0)
        if least < 0:
            cure = "(x + 1) / 2" if self.white == 1 else "(127.5 * (x + 1)).round()"
            raise ValueError(
                f"the model's images run from 0 to {self.white}, but these have negative values: undo their "
                f"normalisation, which for images from -1 to 1 is {cure}"
            )
        if self.white == 1 and largest > 255:
            raise ValueError("the model's images run from 0 to 1, but these go higher: divide them by 255")
        if self.white == 255 and 0.1 < largest <= 1 and (x % 1 > 0).any():
            raise ValueError(
                "the model's images run from 0 to 255, but these only to 1: multiply them by 255, and round"
            )

    def restore(self, x: Tensor, like: Any = None, *, filled: bool = False) -> Tensor:
        return self.restore_cells(x / 255 if self.white == 1 else x)

    def restore_cells(self, x: Tensor, like: Any = None) -> Tensor:
        return x.movedim(1, -1).contiguous() if self.channels_last else x

    def describe(self) -> dict[str, Any]:
        return asdict(self) | {"shape": list(self.shape)}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> "Images":
        images = cls(sizes("shape", description["shape"]), description["channels_last"], description["white"])
        if images.white not in (None, 1, 255) or (images.channels_last and len(images.shape) != 3):
            raise ValueError(f"no images are held as {description}")
        return images
