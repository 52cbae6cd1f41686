"""What the built-in parts share: the context that they may be given and, in encoders and decoders, a network."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..nets import MLP
from .scaling import Scaler, soften

type Shape = tuple[int, ...]
type NetFactory = Callable[[Shape, Shape], nn.Module]


class ContextPart(nn.Module):
    """Centres and scales a context of the given width, which may be 0."""

    float64 = True  # data and context are centred here before they are cast

    def __init__(self, context: int):
        super().__init__()
        self.context = Scaler((context,)) if context else None

    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        if self.context is not None and y is not None:
            self.context.initialize(y)

    def scaled(self, y: Tensor | None) -> Tensor | None:
        """The context as a network should get it, or None if the part takes none."""
        if self.context is None:
            if y is not None:
                raise ValueError("y was given, but this part is not conditional: see the VAE's classes and conditioned")
            return None
        width = len(self.context.center)
        # As many integers as the context is wide could be one label for each row.
        if not isinstance(y, Tensor) or y.shape[-1:] != (width,) or not (y.ndim > 1 or y.is_floating_point()):
            raise ValueError(
                f"this part takes y as a float tensor with {width} numbers in its last axis. For labels, pass "
                f"torch.eye({width})[labels], or use a verb such as generate"
            )
        return soften(self.context(y))


class NetworkPart(ContextPart):
    """Holds `net`, which maps `in_shape` and the context to `out_shape`."""

    def __init__(self, net: NetFactory, in_shape: Shape, out_shape: Shape, context: int):
        super().__init__(context)
        # A vector is extended by the context. An image must keep its shape, so the context is mapped to an image,
        # and added.
        self.context_image = None
        if context and len(in_shape) > 1:
            self.context_image = MLP((context,), in_shape, hidden=())
        elif context:
            in_shape = (in_shape[0] + context,)
        self.net = net(in_shape, out_shape)

    def run(self, h: Tensor, y: Tensor | None) -> Tensor:
        y = self.scaled(y)
        if y is None:
            return self.net(h)
        if self.context_image is not None:
            return self.net(h + self.context_image(y))
        leading = torch.broadcast_shapes(h.shape[:-1], y.shape[:-1])
        return self.net(torch.cat([h.expand(*leading, -1), y.expand(*leading, -1)], -1))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        for name in [name for name in state if name.startswith(prefix + "stamp.")]:  # its name in format 1
            state[prefix + "context_image." + name.removeprefix(prefix + "stamp.")] = state.pop(name)
        super()._load_from_state_dict(state, prefix, *arguments)


def shifts(context: int, out_shape: Shape) -> MLP | None:
    """A network by which a context shifts a prior's parameters. It starts at zero."""
    if not context:
        return None
    net = MLP((context,), out_shape, hidden=(64,))
    for weight in net.layers[-1].parameters():
        nn.init.zeros_(weight)
    return net
