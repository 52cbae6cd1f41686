"""PIL images and image files, read as their viewers show them."""

import copy
import sys
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch.utils.data import Subset

from ...files import PathLike

_KEPT_MODES = ("1", "L", "RGB", "RGBA", "I", "F")  #: NumPy reads these as they are


def pixels_of(image: Image.Image) -> np.ndarray:
    """The upright image as an array, with any channels last."""
    image = _upright(image)
    if image.mode.startswith("I;16"):  # in either order of bytes
        return np.array(image).astype(np.uint16)
    return np.array(image if image.mode in _KEPT_MODES else image.convert("RGB"))


def read_photo(path: PathLike, size: int | None = None) -> Image.Image:
    """An image file as 8-bit RGB, turned as its EXIF tag says. One of 16 bits is scaled down, where PIL would clip it.

    Args:
        path: The file.
        size: Scale it, and cut it to a square with this side.
    """
    with Image.open(path) as opened:
        if size:
            opened.draft("RGB", (size, size))  # a large JPEG is then decoded at a fraction of its size
        image = _upright(opened)
    if image.mode[0] in "IF":
        values, white = np.array(image), 1 if image.mode == "F" else 2**16 - 1
        if not (values.min() >= 0 and values.max() <= white):
            raise ValueError(f"{path} has values outside 0 to {white}, so its white is unknown: read it as an array")
        image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    return ImageOps.fit(image.convert("RGB"), (size, size)) if size else image.convert("RGB")


def _upright(image: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(image) or image  # the pixels are decoded only now
    except OSError as error:
        raise OSError(f"cannot read the image {getattr(image, 'filename', '')}: {error}") from error


def with_faithful_loader(dataset: Any) -> Any:
    """The dataset or, in place of an `ImageFolder` with torchvision's own loader, a copy that uses `read_photo`."""
    if type(dataset) is Subset:
        inner = with_faithful_loader(dataset.dataset)
        return dataset if inner is dataset.dataset else Subset(inner, dataset.indices)
    folders = sys.modules.get("torchvision.datasets.folder")
    if folders is None or getattr(dataset, "loader", None) is not folders.default_loader:
        return dataset
    dataset = copy.copy(dataset)
    dataset.loader = read_photo
    return dataset
