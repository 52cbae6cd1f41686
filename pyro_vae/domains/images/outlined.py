"""The encoder for a grid of latents and an outline: a few more, for the picture as a whole."""

import math

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution

from ...encoders.base import Encoder, posterior_scale
from ...limits import number
from ...nets import ResMLP
from ...parts.network import NetFactory, Shape
from ...registry import register_encoder

SIDE = 32  #: the outline is made from an image that is no larger
EDGES = 5  #: their weight beside the pixels
CELLS = 784  #: its loss is that of an image with so many values, whatever their number


@register_encoder("outlined")
class Outlined(Encoder):
    """A diagonal Gaussian over a grid, from `net`, and over an outline, from a `resmlp` that sees the whole image.

    The grid alone can tell every pixel, so the ELBO would leave the outline empty. This part's own `loss` has a second
    `resmlp` draw the image and its edges from the outline, as a small VAE's decoder would. With the edges it tells
    kinds of object apart better than with the pixels alone.

    Args:
        width: The width of both.
        dropout: The chance that `fit` drops a unit inside one of their blocks.
        blur: The error that the outline may leave, in units of the pixels' spread. With less it holds more.
    """

    def __init__(
        self,
        shape: Shape,
        latent: int,
        net: NetFactory = ResMLP,
        context: int = 0,
        missing: bool = False,
        outline: int = 0,
        width: int = 256,
        dropout: float = 0.0,
        blur: float = 0.8,
    ):
        if not outline or len(shape) not in (2, 3):
            raise ValueError("encoder='outlined' needs images, and latent=(outline, (channels, height, width))")
        super().__init__(shape, latent - outline, 0, net, context, missing)
        self.image, self.blur = (1, *shape)[-3:], number("blur", blur)
        self.shrink = math.ceil(max(shape[-2:]) / SIDE)
        half, quarter = (math.prod(math.ceil(side / self.shrink / k) for side in shape[-2:]) for k in (2, 4))
        cells = self.image[0] * half + 4 * quarter
        self.read = ResMLP((cells + context,), (2, outline), width, dropout=dropout)
        self.draw = ResMLP((outline + context,), (cells,), width, dropout=dropout)

    def forward(self, x: Tensor, y: Tensor | None = None) -> Distribution:
        loc, scale, _ = self.encode(x, y)
        outline = self._outline(self._features(x), y)
        return dist.Normal(torch.cat([loc, outline.loc], -1), torch.cat([scale, outline.scale], -1)).to_event(1)

    def loss(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        features = self._features(x)
        errors = self.draw(self._beside_y(self._outline(features, y).rsample(), y)) - features.nan_to_num(0)
        return (errors * ~features.isnan()).square().mean(-1) * (CELLS / 2 / self.blur**2)

    def _features(self, x: Tensor) -> Tensor:
        """The image at half its size, and the strength of its edges in each direction at a quarter."""
        images = self.scaler(x).reshape(-1, *self.image)
        images = F.avg_pool2d(images, self.shrink, ceil_mode=True) if self.shrink > 1 else images
        grey = images.mean(1, keepdim=True)
        across, down = grey[..., 1:] - grey[..., :-1], grey[:, :, 1:] - grey[:, :, :-1]  # ONNX has no diff
        slopes = torch.cat([F.pad(across, (0, 1)), F.pad(down, (0, 0, 0, 1))], 1)
        edges = (F.avg_pool2d(torch.cat([slopes, -slopes], 1).relu(), 4, ceil_mode=True) + 0.001).sqrt()
        found = [F.avg_pool2d(images, 2, ceil_mode=True), EDGES * (edges - 0.3)]
        return torch.cat([part.flatten(1) for part in found], 1).reshape(*x.shape[: -len(self.shape)], -1)

    def _outline(self, features: Tensor, y: Tensor | None) -> dist.Normal:
        loc, log_scale = self.read(self._beside_y(features.where(~features.isnan(), 0), y)).unbind(-2)
        return dist.Normal(loc, posterior_scale(log_scale))

    def _beside_y(self, h: Tensor, y: Tensor | None) -> Tensor:
        y = self.scaled(y)
        return h if y is None else torch.cat([h, y.expand(*h.shape[:-1], -1)], -1)
