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
        # A vector is extended by the context. An image, which must keep its shape, gets it added.
        self.stamp = None
        if context and len(in_shape) > 1:
            self.stamp = MLP((context,), in_shape, hidden=())
        elif context:
            in_shape = (in_shape[0] + context,)
        self.net = net(in_shape, out_shape)
        self.capturable = self.capturable and getattr(self.net, "capturable", False)

    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        if self.context is not None and y is not None:
            self.context.initialize(y)

    def run(self, h: Tensor, y: Tensor | None) -> Tensor:
        if self.context is None:
            return self.net(h)
        if y is None:
            raise ValueError("this part is conditional: pass the context, one-hot for classes, as y")
        y = soften(self.context(y))
        if self.stamp is not None:
            return self.net(h + self.stamp(y))
        leading = torch.broadcast_shapes(h.shape[:-1], y.shape[:-1])
        return self.net(torch.cat([h.expand(*leading, -1), y.expand(*leading, -1)], -1))
