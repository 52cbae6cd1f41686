"""What the built-in decoders share."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from ..limits import reserve
from ..nets import ResMLP
from ..parts.network import NetFactory, NetworkPart, Shape


class Decoder(NetworkPart):
    """Independent cells, each with `outputs` numbers from the network.

    A subclass supplies `cells`, their distribution, and `start`, the `baseline` that makes an untrained
    decoder match the data's marginals.
    """

    baseline: Tensor
    outputs = 1

    def __init__(self, latent: int, shape: Shape, net: NetFactory = ResMLP, context: int = 0):
        planes = (1, *shape) if len(shape) == 2 else shape
        reserve(math.prod(shape))
        super().__init__(net, (latent,), (self.outputs * planes[0], *planes[1:]), context)
        self.shape, self.axes = shape, len(planes)
        self.register_buffer("baseline", torch.zeros(shape))

    @torch.no_grad()
    def initialize(self, x: Tensor, y: Tensor | None = None) -> None:
        super().initialize(x, y)
        self.baseline.copy_(self.start(x))

    def forward(self, z: Tensor, y: Tensor | None = None) -> Distribution:
        h = self.run(z, y)
        outputs = () if self.outputs == 1 else (self.outputs,)
        return self.cells(h.reshape(*h.shape[: -self.axes], *outputs, *self.shape)).to_event(len(self.shape))

    def start(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def cells(self, h: Tensor) -> Any:
        raise NotImplementedError


def smoothed_mean(x: Tensor) -> Tensor:
    """Each cell's mean, with half a count added so that a cell that is always 0 or 1 is not certain."""
    return (x.double().nansum(0) + 0.5) / ((~x.isnan()).sum(0) + 1)
