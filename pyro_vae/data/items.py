"""The items of a dataset, and the batches of a loader, in the forms that people give them."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import default_collate

from .domain import unwrapped

X_KEYS = ("x", "image", "images", "img", "pixel_values", "data", "features")
Y_KEYS = ("y", "label", "labels", "target", "targets")


def as_pair(item: Any) -> tuple[Any, Any]:
    """The `x` of an item or a batch, and its `y` or None."""
    if isinstance(item, Mapping):
        x_key, y_key = _keys(item)
        item = item[x_key], item.get(y_key)
    x, y = (*item, None)[:2] if isinstance(item, (tuple, list)) else (item, None)
    if isinstance(x, list) and x and is_wrapped_row(x[0]):
        return collate(x)[0], y
    return x if hasattr(x, "shape") else unwrapped(x), y


def as_given(item: Any) -> tuple[Any, Any]:
    """As `as_pair`, for a domain that reads its own containers: only a tuple of two is taken apart."""
    return item if isinstance(item, tuple) and len(item) == 2 else (item, None)


def is_wrapped_row(value: Any) -> bool:
    """Whether it is no array, but an object that a domain turns into one, as it does a PIL image."""
    return not hasattr(value, "shape") and hasattr(unwrapped(value), "shape")


def is_item(value: Any) -> bool:
    return isinstance(value, Mapping) or is_wrapped_row(value)


def _keys(item: Mapping) -> tuple[Any, Any]:
    """The keys of a dict's `x`, and of its `y` or None."""
    xs, ys = ([key for key in keys if key in item] for keys in (X_KEYS, Y_KEYS))
    xs = xs or [
        key for key, value in item.items() if key not in ys and (is_wrapped_row(value) or getattr(value, "ndim", 0) > 1)
    ]
    if len(xs) != 1:
        raise TypeError(f"a dict must have its rows under one of the keys {X_KEYS}, but this has {tuple(item)}")
    return xs[0], ys[0] if ys else None


def refuse_unused_values(item: Any, *, batched: bool) -> None:
    """Raise an error for a dict with measurements beside its `x` and `y`. Text and an integer for each row may stay."""
    if not isinstance(item, Mapping):
        return
    used = _keys(item)
    for key, value in item.items():
        if key not in used and _is_measured(value, axes=int(batched)):
            raise ValueError(
                f"the dict has values under {key!r} too, but only {used[0]!r} would be modelled: leave {key!r} out, "
                "or model both with a domain of your own"
            )


def _is_measured(value: Any, axes: int) -> bool:
    """Whether it holds fractions, or numbers along more than this many axes."""
    if isinstance(value, (list, tuple)):
        return bool(value) and _is_measured(value[0], axes - 1)
    if is_wrapped_row(value) or isinstance(value, float) or (isinstance(value, int) and axes < 0):
        return True
    return hasattr(value, "shape") and (len(value.shape) > axes or "float" in str(getattr(value, "dtype", "")))


def holds_items(data: Any) -> bool:
    """Whether it is a list of such items, or a Hugging Face dataset, which is like one."""
    if not (isinstance(data, (list, tuple)) or hasattr(type(data), "features")):
        return False
    first = data[0] if len(data) else None
    return is_item(first[0] if isinstance(first, tuple) and first else first)


def collate(items: list[Any], split: Callable[[Any], tuple[Any, Any]] = as_pair) -> tuple[Any, Any]:
    """Items as one batch."""
    xs, ys = zip(*map(split, items), strict=True)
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
