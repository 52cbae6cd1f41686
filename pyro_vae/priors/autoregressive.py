"""Priors that are autoregressive flows."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from ..distributions import flows
from ..parts.network import ContextPart
from ..registry import register_prior


class FlowPrior(ContextPart):
    """A Zuko flow over the standard normal."""

    def __init__(self, *arguments: Any, context: int, **options: Any):
        super().__init__(context)
        self.flow = flows.autoregressive(*arguments, context=context, **options)

    def forward(self, y: Tensor | None = None) -> Distribution:
        return flows.with_fast_sampling(self.flow, self.scaled(y))

    @staticmethod
    def defaults(shape: tuple[int, ...]) -> dict[str, Any]:
        return {"hidden_features": (32, 32)} if math.prod(shape) <= 256 else {}


@register_prior("maf")
class MAF(FlowPrior):
    """A masked autoregressive flow (Papamakarios, Pavlakou and Murray, 2017).

    With one latent, affine transforms could only give a Gaussian, so they are splines there.

    Args:
        transforms: The number of autoregressive transforms.
        hidden_features: The hidden layers of each transform's network.
        randperm: Order the latents at random in each transform, rather than back and forth.
    """

    def __init__(
        self,
        latent: int,
        transforms: int = 3,
        hidden_features: Sequence[int] = (256, 256),
        randperm: bool = False,
        context: int = 0,
    ):
        super().__init__(
            latent, transforms, hidden_features, 8 if latent == 1 else None, randperm=randperm, context=context
        )


@register_prior("nsf")
class NSF(FlowPrior):
    """A neural spline flow (Durkan, Bekasov, Murray and Papamakarios, 2019), with the options of `maf`.

    Args:
        bins: The number of pieces in each spline.
    """

    def __init__(
        self,
        latent: int,
        transforms: int = 2,
        hidden_features: Sequence[int] = (128, 128),
        randperm: bool = False,
        bins: int = 4,
        context: int = 0,
    ):
        super().__init__(latent, transforms, hidden_features, bins, randperm=randperm, context=context)
