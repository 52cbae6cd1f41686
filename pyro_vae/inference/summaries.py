"""Embeddings of one size, and short ones, for models that have many latents."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.ragged import before_the_end
from ..model import Model


def stretched(z: Tensor, x: Tensor, steps: int) -> Tensor:
    """The latents for each step of the rows `x`, as so many steps. Each new one is the mean of those that it covers."""
    z, lengths = z.unflatten(1, (x.shape[1], -1)), _lengths(x)
    sums, borders = F.pad(z.cpu().double().cumsum(1), (0, 0, 1, 0)), torch.arange(steps + 1) * lengths.cpu()
    first, last = borders[:, :-1, None] // steps, -(-borders[:, 1:, None] // steps)
    return ((sums.take_along_dim(last, 1) - sums.take_along_dim(first, 1)) / (last - first)).flatten(1).to(z)


def shortened(model: Model, z: Tensor, x: Tensor | None = None) -> Tensor:
    """A short vector for each embedding: its outline or, of latents for each step, their means, spreads and changes."""
    if not model.config.stepwise:
        return z[:, -model.config.outline :] if model.config.outline and z.shape[1] == model.latent else z
    z = z.unflatten(1, (-1, model.latent))
    lengths = z.new_full((len(z), 1), z.shape[1]) if x is None else _lengths(x)
    inside = (torch.arange(z.shape[1], device=z.device) < lengths)[..., None]
    mean = (z * inside).sum(1) / lengths
    spread, change = ((z - mean[:, None]) * inside).norm(dim=1), (z.diff(dim=1) * inside[:, 1:]).norm(dim=1)
    return torch.cat([mean, spread / lengths.sqrt(), change / lengths.sqrt()], 1)


def _lengths(x: Tensor) -> Tensor:
    return before_the_end(x.isnan()).sum(1, keepdim=True).clamp(min=1)
