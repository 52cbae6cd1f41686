"""Latent sites as vectors of real numbers, which is how `embed` gives them, and how to stay on their supports."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, constraints

from ..distributions import is_on_sphere, mean, support, unwrap
from .traces import Site


class Latent(NamedTuple):
    """One latent site."""

    width: int  #: how many numbers it has for each row
    vector: int  #: how many of them lie on one sphere
    geometry: Literal["convex", "discrete", "sphere"]

    @classmethod
    def of(cls, site: Site, rows: int) -> Latent:
        value, values = site["value"], support(site["fn"])
        width = math.prod(site["fn"].shape()) // rows
        if values.is_discrete:
            return cls(width, 1, "discrete")
        return cls(width, value.shape[-1], "sphere") if is_on_sphere(values, value) else cls(width, 1, "convex")

    def project(self, distribution: Distribution, numbers: Tensor) -> Tensor:
        """The nearest value that the site can take."""
        if self.geometry == "sphere":
            length = numbers.norm(dim=-1, keepdim=True)
            return torch.where(length > 0, numbers / length, self.vector**-0.5)
        if self.geometry == "convex":
            return numbers
        if support(distribution) is constraints.one_hot:
            return torch.zeros_like(numbers).scatter_(-1, numbers.argmax(-1, keepdim=True), 1)
        return numbers.round().long() if isinstance(unwrap(distribution), Categorical) else numbers.round()

    def between(self, a: Tensor, b: Tensor, fractions: Tensor) -> Tensor:
        """The shortest way from one value to another, each of shape `(1, width)`, at a column of fractions."""
        if self.geometry == "convex":
            return a.lerp(b, fractions)
        if self.geometry == "discrete":
            return torch.where(fractions < 0.5, a, b)
        a, b = (end.reshape(-1, self.vector) for end in (a, b))
        cosine = (a * b).sum(1, keepdim=True)
        across = b - cosine * a
        angle = torch.atan2(across.norm(dim=1, keepdim=True), cosine)
        # Between opposite points every direction is as short, so take the axis that is most nearly at a right angle.
        axis = torch.zeros_like(a).scatter_(1, a.abs().argmin(1, keepdim=True), 1)
        across = torch.where(angle.sin() > 1e-4, across, axis - (axis * a).sum(1, keepdim=True) * a)
        turned = angle * fractions[..., None]
        return (turned.cos() * a + turned.sin() * torch.nn.functional.normalize(across, dim=1)).flatten(1)


def centre(distribution: Distribution, latent: Latent) -> Tensor:
    """The mean, moved onto the support. The levels of a categorical have no order, so for that it is the mode."""
    base, shape = unwrap(distribution), (*distribution.batch_shape, *distribution.event_shape)
    if isinstance(base, Categorical):
        return base.logits.argmax(-1).expand(shape)
    return latent.project(distribution, mean(distribution).expand(shape))
