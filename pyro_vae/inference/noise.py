"""Moves through the noise from which a flow prior draws. There every direction leads to rows that are like the data."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..distributions import from_normal, to_normal
from ..model import Model
from .latents import Latent
from .tracer import Tracer


def through_noise(model: Model, line: Tensor, y: Tensor | None) -> Tensor:
    """In place of evenly spaced embeddings, the arc between the noise of the two ends, if the prior has any."""
    prior_given = Tracer(model).prior_given
    push, pull = from_normal(prior_given(y)), to_normal(prior_given(y if y is None or len(y) == 1 else y[[0, -1]]))
    if not (push and pull):
        return line
    ends = pull(line[[0, -1]])
    fractions, arcs = torch.linspace(0, 1, len(line))[:, None].to(line), []
    # The midpoint of a straight line would be shorter than any noise that training saw.
    for part in ends.split(model.latent - model.config.outline, 1):
        lengths, sphere = part.norm(dim=1, keepdim=True), Latent(part.shape[1], part.shape[1], "sphere")
        first, last = F.normalize(part, dim=1).split(1)
        arcs.append(sphere.between(first, last, fractions) * lengths[0].lerp(lengths[1], fractions))
    return torch.cat([line[:1], push(torch.cat(arcs, 1))[1:-1], line[-1:]])


def with_other_outlines(model: Model, z: Tensor, changed: Tensor, y: Tensor | None) -> Tensor:
    """For embeddings that differ from `z` in their outline: those whose grids have the same noise as that of `z`."""
    prior = Tracer(model).prior_given(y)
    if not (push := from_normal(prior)) or not (pull := to_normal(prior)):
        return changed
    cells = model.latent - model.config.outline
    return push(torch.cat([pull(z)[:, :cells].expand(len(changed), -1), pull(changed)[:, cells:]], 1))
