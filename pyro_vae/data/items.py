"""The items of a dataset, and the batches of a loader, in the forms that people give them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL.Image import Image
from torch.utils.data import default_collate

X_KEYS = ("x", "image", "images", "img", "pixel_values", "data", "features")
Y_KEYS = ("y", "label", "labels", "target", "targets")


def as_pair(item: Any) -> tuple[Any, Any]:
    """The `x` of an item or a batch, and its `y` or None."""
    if isinstance(item, Mapping):
        xs, ys = ([key for key in keys if key in item] for keys in (X_KEYS, Y_KEYS))
        xs = xs or [
            key
            for key, value in item.items()
            if key not in ys and (isinstance(value, Image) or getattr(value, "ndim", 0) > 1)
        ]
        if len(xs) != 1:
            raise TypeError(f"a dict must have its rows under one of the keys {X_KEYS}, but this has {tuple(item)}")
        item = item[xs[0]], item[ys[0]] if ys else None
    x, y = (*item, None)[:2] if isinstance(item, (tuple, list)) else (item, None)
    if isinstance(x, Image):
        x = np.array(x if x.mode in ("1", "L", "RGB", "RGBA", "I", "I;16", "F") else x.convert("RGB"))
    elif isinstance(x, list) and x and isinstance(x[0], Image):
        x = collate(x)[0]
    return x, y


def holds_items(data: Any) -> bool:
    """Whether it is a list of PIL images or of dicts, or a Hugging Face dataset, which is like one."""
    if not (isinstance(data, (list, tuple)) or hasattr(type(data), "features")):
        return False
    first = data[0] if len(data) else None
    return isinstance(first[0] if isinstance(first, tuple) and first else first, (Image, Mapping))


def collate(items: list[Any]) -> tuple[Any, Any]:
    """Items as one batch."""
    xs, ys = zip(*map(as_pair, items), strict=True)
    if len(shapes := {tuple(x.shape) for x in xs if hasattr(x, "shape")}) > 1:
        raise mixed_shapes(*list(shapes)[:2])
    try:
        return default_collate(list(xs)), None if ys[0] is None else default_collate(list(ys))
    except RuntimeError as error:
        raise ValueError(f"the dataset's labels differ in shape ({error})") from None


def mixed_shapes(one: tuple[int, ...], other: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"the items differ in shape, such as {one} and {other}: resize them to one, as by torchvision's "
        "transform=Compose([Resize(64), CenterCrop(64)]), and convert grey images among colour ones to RGB"
    )
