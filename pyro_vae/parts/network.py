"""What the built-in encoders and decoders share: a network, and the context that it may be given."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor, nn

from ..nets import MLP
from ..registry import BuiltIn
from .scaling import Scaler, soften

Shape: TypeAlias = tuple[int, ...]
NetFactory: TypeAlias = Callable[[Shape, Shape], nn.Module]


class NetworkPart(BuiltIn):
    """Holds `net`, which maps `in_shape` and a context of the given width to `out_shape`."""

    float64 = True  # data and context are centred here before they are cast

    def __init__(self, net: NetFactory, in_shape: Shape, out_shape: Shape, context: int):
        super().__init__()
        self.context = Scaler((context,)) if context else None
        # A vector is extended by the context. An image must keep its shape, so the context is stamped onto it:
        # mapped to an image, and added.
        self.stamp = None
        if context and len(in_shape) > 1:
            self.stamp = MLP((context,), in_shape, hidden=())
        elif context:
            in_shape = (in_shape[0] + context,)
        self.net = net(in_shape, out_shape)

    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        if self.context is not None and y is not None:
            self.context.initialize(y)

    def misfits(self, x: Tensor) -> list[int]:
        """The columns, or channels, in which these rows are too far from the part's scales to be learned."""
        return []

    def run(self, h: Tensor, y: Tensor | None) -> Tensor:
        if self.context is None:
            if y is not None:
                raise ValueError("y was given, but this part is not conditional: build the VAE with classes or context")
            return self.net(h)
        width = len(self.context.center)
        # As many integers as the context is wide could be one label for each row.
        if not isinstance(y, Tensor) or y.shape[-1:] != (width,) or not (y.ndim > 1 or y.is_floating_point()):
            raise ValueError(
                f"this part takes y as a float tensor with {width} numbers in its last axis. For labels, pass "
                f"torch.eye({width})[labels], or use a verb such as generate"
            )
        y = soften(self.context(y))
        if self.stamp is not None:
            return self.net(h + self.stamp(y))
        leading = torch.broadcast_shapes(h.shape[:-1], y.shape[:-1])
        return self.net(torch.cat([h.expand(*leading, -1), y.expand(*leading, -1)], -1))
