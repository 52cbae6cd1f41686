"""Images, whose axes or units may differ from the model's."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.distributions.constraints import Constraint

from ...data import Domain, Rows, register_domain
from ...data.containers import as_array
from ...data.opening import row_shape
from ...distributions import bounds
from ...limits import MAX_GRID, sizes
from ...parts.contract import KINDS
from ...registry import name_of
from ..arrays import for_values, look_at
from .reading import pixels_of, with_faithful_loader


@register_domain("images")
@dataclass(frozen=True, repr=False)
class ImageDomain(Domain):
    """The model takes images channels-first and, if they have 8 bits, as integers.

    Attributes:
        shape: That of one image as the user holds it.
        channels_last: Its axes are height, width and channels.
        white: The value of white in an 8-bit image, 1 or 255. It is None for other images.
    """

    shape: tuple[int, ...]
    channels_last: bool
    white: int | None = None

    array_like = True

    @classmethod
    def detect(cls, data: Any, arguments: dict[str, Any], named: bool) -> Self | None:  # type: ignore[override]
        held = row_shape(data)
        last = len(held) == 3 and held[2] in (1, 3, 4) and held[0] > 4
        shape = sizes("shape", arguments.get("shape") or held)
        is_image = last or len(shape) == 2 or (len(shape) == 3 and (named or shape[0] <= 4))
        return cls(held, last) if is_image or name_of(arguments.get("decoder")) == "pixels" else None

    def defaults(self, rows: Rows, arguments: dict[str, Any], named: bool = False) -> dict[str, Any]:  # type: ignore[override]
        found, shape, decoder = look_at(rows), rows.schema.shape, name_of(arguments.get("decoder"))
        if len(shape) == 2 and not (named or decoder == "pixels" or "bits" in found):
            _refuse_series(rows.subset(rows.spread(256)).head(256).x, found)
        white = 1 if "bits" in found else 255 if "integers" in found else 1 if "over 255" in found else None
        chosen = for_values(rows, decoder or ("pixels" if white and "bits" not in found else None), found)
        if chosen["decoder"] == "pixels":
            chosen["layout"] = replace(self, white=white)
        elif not self.channels_last:  # they are held as the model takes them
            chosen["layout"] = None
        if len(shape) in (2, 3) and chosen["decoder"] in ("pixels", "gaussian") and min(shape[-2:]) >= 16:
            # The prior and the net are for a grid, which a module or a plain number of latents rules out.
            has_module = any(isinstance(arguments.get(kind), nn.Module) for kind in KINDS)
            if isinstance(arguments.get("latent", None if has_module else ()), (tuple, list)):
                latent = arguments.get("latent")
                has_outline = (
                    len(latent) == 2 if latent else name_of(arguments.get("encoder", "outlined")) == "outlined"
                )
                has_outline &= bool(latent) or name_of(arguments.get("net", "conv")) == "conv"
                needs_density = bool(arguments.get("missing", chosen["missing"]) or arguments.get("classes"))
                chosen |= _for_photographs((1, *shape)[-3:], len(rows), has_outline, needs_density)
        if (
            chosen["decoder"] == "pixels"
            and "latent" not in chosen
            and not isinstance(arguments.get("latent"), (tuple, list))
        ):
            chosen["decoder"] = ("pixels", {"linked": False})
        return chosen

    @staticmethod
    def unwrap(data: Any) -> Any:
        return pixels_of(data) if isinstance(data, Image) else with_faithful_loader(data)

    def __repr__(self) -> str:
        axes = ", channels last" if self.channels_last else ""
        return f"  images of shape {self.shape}{axes}" + (f", 8 bits from 0 to {self.white}" if self.white else "")

    def read(self, data: Any) -> Any:
        array = as_array(data)
        if array.ndim == 2 and self.channels_last:  # flat rows, or one image without its only channel
            array = array.reshape(-1, *self.shape)
        if array.ndim > len(self.shape) and math.prod(array.shape[1:]) != math.prod(self.shape):
            raise ValueError(
                f"the images have the shape {tuple(array.shape[1:])}, but the model's have {self.shape}: resize them "
                "to one size, as by torchvision's transform=Compose([Resize(64), CenterCrop(64)])"
            )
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

    def advice(self, support: Constraint) -> str | None:
        if bounds(support) == (0, 255):
            return "8-bit pixels: resize or filter images before they become tensors, or use decoder='gaussian'"
        return None

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if math.prod(self.shape) != math.prod(shape):
            raise ValueError(f"shape is {shape}, but the images have the shape {self.shape}")

    def restore(self, x: Tensor, like: Any) -> Tensor:
        return self.restore_cells(x / 255 if self.white == 1 else x, like)

    def restore_cells(self, scores: Tensor, like: Any) -> Tensor:
        return scores.movedim(1, -1).contiguous() if self.channels_last else scores

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        images = cls(sizes("shape", description["shape"]), description["channels_last"], description["white"])
        if images.white not in (None, 1, 255) or (images.channels_last and len(images.shape) != 3):
            raise ValueError(f"no images are held as {description}")
        return images


def _refuse_series(x: Tensor, found: set[str]) -> None:
    """Raise an error for rows with two axes unless a model of grey images suits them, whatever they are."""
    x = x.double().cpu()
    x = x.where(~x.isnan(), x.nanmean(0)).nan_to_num(0)
    lines = x.flatten(0, 1), x.transpose(1, 2).flatten(0, 1)
    is_smooth, is_bytes = all(_likeness(side) > 0.4 for side in lines), bool(found & {"integers", "over 255"})
    if is_bytes and is_smooth:
        return
    few_levels = "integers" in found and x.max() < 128 and x.shape[1] != x.shape[2]
    if few_levels or any(map(_has_own_units, lines)):
        raise ValueError(
            f"rows of the shape {tuple(x.shape[1:])} may be grey images, or series whose channels have their own "
            "units: pass domain='images' or, with the axes (rows, steps, channels), domain='series'"
        )


def _likeness(lines: Tensor) -> float:
    """The usual correlation between a column and the next."""
    u = (lines - lines.mean(0)) / lines.std(0, correction=0)
    return float((u[:, 1:] * u[:, :-1]).mean(0).nanmedian()) if lines.shape[1] > 1 else 0


def _has_own_units(lines: Tensor) -> bool:
    """Whether a column that varies is wholly unlike the next, in its spread or its mean."""
    spreads = lines.std(0, correction=0)
    means, spreads = lines.mean(0)[spreads > 0], spreads[spreads > 0]
    if len(spreads) < 2 or len(lines) < 32:
        return False
    wider, narrower = spreads[1:].maximum(spreads[:-1]), spreads[1:].minimum(spreads[:-1])
    return bool((((wider > 5 * narrower) & (wider > spreads.max() / 3)) | (means.diff().abs() > 5 * wider)).any())


def _for_photographs(image: tuple[int, ...], rows: int, has_outline: bool, needs_density: bool) -> dict[str, Any]:
    patch = 4 if max(image[1:]) <= 64 else 8 if max(image[1:]) <= 256 else 16
    channels = (8 if image[0] == 1 else 10) * (1 if patch == 4 else 2)
    while True:
        multiple = 4 if max(image[1:]) <= 16 * patch else 8  # so that the prior can halve the grid
        sides = [multiple * math.ceil(side / patch / multiple) for side in image[1:]]
        if channels * math.prod(sides) <= MAX_GRID:
            break
        patch += 8
    prior: dict[str, float]
    if rows < 500:
        net, prior = {"width": 32, "blocks": 1, "dropout": 0.2}, {"width": 16, "blocks": 0, "transforms": 1}
    elif rows < 5000:
        net, prior = {"width": 64, "dropout": 0.1}, {"width": 48, "dropout": 0.1}
    else:
        net, prior = {}, {}
    chosen = {"latent": (channels, *sides), "prior": ("pyramid", prior), "net": ("conv", net)}
    if not has_outline:
        return chosen
    # A pyramid draws only textures of colour photographs. On grey digits and clothes it was the better one.
    if image[0] >= 3 and rows >= 500 and not needs_density:
        chosen["prior"] = ("flow_matching", {"width": 96 if rows >= 5000 else 48, "draws": 2})
    encoder = {} if rows >= 5000 else {"width": 128, "dropout": 0.2}
    return chosen | {"latent": (32, chosen["latent"]), "encoder": ("outlined", encoder)}
