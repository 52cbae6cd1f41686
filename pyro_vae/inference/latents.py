"""Latent sites as vectors of real numbers, which is how `embed` gives them and the plots take them."""

import torch
import torch.nn.functional as F
from torch import Size, Tensor
from torch.distributions import Categorical, Distribution, constraints

from ..distributions import mean, support, unwrap


def shape_of(distribution: Distribution) -> Size:
    """The shape of a draw as numbers. A categorical one is one-hot."""
    base = unwrap(distribution)
    levels = base.param_shape[-1:] if isinstance(base, Categorical) else ()
    return Size((*distribution.batch_shape, *distribution.event_shape, *levels))


def event_axes(distribution: Distribution) -> int:
    return len(shape_of(distribution)) - len(distribution.batch_shape)


def expected(distribution: Distribution) -> Tensor:
    """The mean of those numbers."""
    base = unwrap(distribution)
    return (base.probs if isinstance(base, Categorical) else mean(distribution)).expand(shape_of(distribution))


def to_numbers(distribution: Distribution, value: Tensor) -> Tensor:
    base = unwrap(distribution)
    return F.one_hot(value.long(), base.param_shape[-1]).to(base.probs) if isinstance(base, Categorical) else value


def to_value(distribution: Distribution, numbers: Tensor) -> Tensor:
    """The value that the site takes for these numbers. A discrete site takes the nearest that it can."""
    values = support(distribution)
    if isinstance(unwrap(distribution), Categorical):
        return numbers.argmax(-1)
    if values is constraints.one_hot:
        return torch.zeros_like(numbers).scatter_(-1, numbers.argmax(-1, keepdim=True), 1)
    return numbers.round() if values.is_discrete else numbers
