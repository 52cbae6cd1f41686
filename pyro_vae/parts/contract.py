"""How a VAE calls its three parts, whoever wrote them."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Size, Tensor, nn
from torch.distributions import Distribution, Independent, Normal

from ..distributions import cells_of, flattened
from ..runtime import first_tensor

KINDS = ("prior", "encoder", "decoder")

BESIDE_PRIOR = ("encoder", "decoder")


def cast(part: nn.Module, value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value` in the model's dtype, unless it is float64 and the part says `float64 = True`."""
    return value if value.dtype == torch.float64 and getattr(part, "float64", False) else value.to(dtype)


def call(part: nn.Module, value: Tensor, y: Tensor | None, dtype: torch.dtype) -> Distribution:
    """Call an encoder or decoder, with the context only if there is one."""
    value = cast(part, value, dtype)
    return part(value) if y is None else part(value, cast(part, y, dtype))


def call_prior(prior: nn.Module, y: Tensor | None, dtype: torch.dtype) -> Distribution:
    return prior() if y is None else prior(cast(prior, y, dtype))


def loss_of(part: nn.Module) -> Callable | None:
    """The part's method `loss`, if it has one. An attribute of that name, such as a criterion, is none."""
    loss = getattr(part, "loss", None)
    return loss if inspect.ismethod(loss) else None


def one_for_each(kind: str, found: Any, shape: Size) -> Tensor:
    """What a part's `loss` gave, once it has been seen to have this shape."""
    if not isinstance(found, Tensor) or found.shape != shape:
        raise ValueError(
            f"the {kind}'s loss must give one number for each row, in the shape {tuple(shape)}, but has the shape "
            f"{tuple(getattr(found, 'shape', ()))}: sum within a row, and do not average over the rows"
        )
    return found


def own_loss(
    prior: nn.Module, y: Tensor | None, dtype: torch.dtype, size: int | None = None
) -> Callable[[Tensor], Tensor] | None:
    """The prior's `loss` as a function of z, if it has one. It is given flat rows, whatever axes z has.

    With a `size`, it gets only so many of the first latents.
    """
    if (loss := loss_of(prior)) is None:
        return None

    def of_rows(z: Tensor) -> Tensor:
        rows = z.reshape(-1, z.shape[-1])
        rows = rows if size in (None, z.shape[-1]) else rows[:, :size]
        context = () if y is None else (cast(prior, y, dtype).expand(*z.shape[:-1], -1).reshape(len(rows), -1),)
        return one_for_each("prior", loss(rows, *context), rows.shape[:1]).reshape(z.shape[:-1])

    return of_rows


class Borrowed:
    """The encoder as a prior sees it: callable, but no submodule, so that its weights are saved once."""

    def __init__(self, encoder: nn.Module, context: int, grid: tuple[int, ...] = (), stepwise: bool = False):
        self.encoder, self.context, self.grid, self.stepwise = encoder, context, grid, stepwise

    def of_steps(self, x: Tensor, y: Tensor | None = None) -> Distribution:
        """The posterior as the encoder gives it, with any axis of steps."""
        if self.context and y is None:
            y = x.new_zeros(len(x), self.context)
        return call(self.encoder, x, y, first_tensor(self.encoder).dtype)

    def __call__(self, x: Tensor, y: Tensor | None = None) -> Distribution:
        """One posterior for each row. Of latents for each step, it is the middle one's."""
        posterior = flattened(self.of_steps(x, y), self.grid)
        if not self.stepwise:
            return posterior
        if not isinstance(normal := cells_of(posterior), Normal):
            raise ValueError("with a latent for each step, a prior that runs the encoder needs encoder='diagonal'")
        return Independent(Normal(normal.loc[:, x.shape[1] // 2], normal.scale[:, x.shape[1] // 2]), 1)


def estimates_density(prior: nn.Module) -> bool:
    """Whether it has a loss of its own, and a `log_prob` that is a slow and random estimate which errs low."""
    return loss_of(prior) is not None and getattr(prior, "estimates_density", False)
