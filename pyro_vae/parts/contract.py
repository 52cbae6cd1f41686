"""How a VAE calls its three parts, whoever wrote them."""

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..runtime import first_tensor

KINDS = ("prior", "encoder", "decoder")


def cast(part: nn.Module, value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value` in the model's dtype, unless it is float64 and the part says `float64 = True`."""
    return value if value.dtype == torch.float64 and getattr(part, "float64", False) else value.to(dtype)


def call(part: nn.Module, value: Tensor, y: Tensor | None, dtype: torch.dtype) -> Distribution:
    """Call an encoder or decoder, with the context only if there is one."""
    value = cast(part, value, dtype)
    return part(value) if y is None else part(value, cast(part, y, dtype))


class Borrowed:
    """The encoder as a prior sees it: callable, but no submodule, so that its weights are saved once."""

    def __init__(self, encoder: nn.Module, context: int):
        self.encoder, self.context = encoder, context

    def __call__(self, x: Tensor, y: Tensor | None = None) -> Distribution:
        if self.context and y is None:
            y = x.new_zeros(len(x), self.context)
        return call(self.encoder, x, y, first_tensor(self.encoder).dtype)
