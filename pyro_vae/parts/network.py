"""What the built-in parts share: the context that they may be given and, in encoders and decoders, a network."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..limits import reserve
from ..nets import MLP
from ..runtime import first_tensor
from .scaling import Scaler, soften

type Shape = tuple[int, ...]
type NetFactory = Callable[[Shape, Shape], nn.Module]


class Addition(nn.Module):
    """What some `columns` of y add to a part's vectors of these shapes. A row that has zero there gets exactly zero."""

    def __init__(self, columns: Sequence[int], shapes: dict[str, Shape]):
        super().__init__()
        self.shapes = shapes
        self.register_buffer("columns", torch.tensor(columns), persistent=False)
        reserve(len(columns) * sum(map(math.prod, shapes.values())))
        self.shifts = nn.ParameterDict({name: torch.zeros(len(columns), math.prod(s)) for name, s in shapes.items()})

    def forward(self, name: str, y: Tensor) -> Tensor:
        weights = self.shifts[name]
        return (y.index_select(-1, self.get_buffer("columns")).to(weights) @ weights).unflatten(-1, self.shapes[name])


class ContextPart(nn.Module):
    """Centres and scales a context of the given width, which may be 0."""

    float64 = True  # data and context are centred here before they are cast

    def __init__(self, context: int):
        super().__init__()
        self.context, self.y_width = Scaler((context,)) if context else None, context
        self.additions = nn.ModuleList()

    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        if self.context is not None and y is not None:
            self.context.initialize(y[:, : len(self.context.center)])

    def extend(self, columns: Sequence[int]) -> None:
        """Get new weights for these columns of y, which may lie past its old end. They start by changing nothing."""
        self.y_width = max(self.y_width, max(columns) + 1)
        self.additions.append(Addition(columns, self.shifted()).to(first_tensor(self)))

    def shifted(self) -> dict[str, Shape]:
        """The vectors that an addition shifts, by name."""
        assert self.context is not None
        return {"context": (len(self.context.center),)}

    def added(self, name: str, value: Tensor, y: Tensor | None) -> Tensor:
        """One of those vectors, after the additions for `y`."""
        for addition in self.additions:
            value = value + addition(name, y)
        return value

    def scaled(self, y: Tensor | None) -> Tensor | None:
        """The context as a network should get it, or None if the part takes none."""
        if self.context is None:
            if y is not None:
                raise ValueError("y was given, but this part is not conditional: see the VAE's classes and conditioned")
            return None
        width = self.y_width
        # As many integers as the context is wide could be one label for each row.
        if not isinstance(y, Tensor) or y.shape[-1:] != (width,) or not (y.ndim > 1 or y.is_floating_point()):
            raise ValueError(
                f"this part takes y as a float tensor with {width} numbers in its last axis. For labels, pass "
                f"torch.eye({width})[labels], or use a verb such as generate"
            )
        return self.added(
            "context", soften(self.context(y[..., : len(self.context.center)] if self.additions else y)), y
        )


class NetworkPart(ContextPart):
    """Holds `net`, which maps `in_shape` and the context to `out_shape`."""

    def __init__(self, net: NetFactory, in_shape: Shape, out_shape: Shape, context: int):
        super().__init__(context)
        # A vector is extended by the context. An image must keep its shape, so the context is mapped to an image,
        # and added.
        self.context_image, self.ends = None, {"input": tuple(in_shape), "output": tuple(out_shape)}
        if context and len(in_shape) > 1:
            self.context_image = MLP((context,), in_shape, hidden=())
        elif context:
            in_shape = (in_shape[0] + context,)
        self.net = net(in_shape, out_shape)

    def shifted(self) -> dict[str, Shape]:
        return super().shifted() | self.ends

    def run(self, h: Tensor, y: Tensor | None) -> Tensor:
        scaled = self.scaled(y)
        return self.added("output", self._network(self.added("input", h, y), scaled), y)

    def _network(self, h: Tensor, y: Tensor | None) -> Tensor:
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
