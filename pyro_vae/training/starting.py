"""A head start for new dense networks on wide rows of bits: they begin as the data's principal components."""

import torch
from torch import Tensor, nn

from ..decoders.bernoulli import Bernoulli
from ..encoders.base import Encoder
from ..model import Model
from ..nets import ResMLP
from ..parts.past import is_as_built

ROWS, MOST_CELLS = 4096, 4096
WHITENING = 0.3  #: at 1 all components would reach the network with the same spread, and at 0 with their own


@torch.no_grad()
def from_components(model: Model, x: Tensor) -> None:
    """Set the networks' outer layers from these rows, if the model is of that kind and has its first weights."""
    encoder, decoder, x = model.encoder, model.decoder, x[:: len(x) // ROWS + 1]
    if not (isinstance(encoder, Encoder) and type(decoder) is Bernoulli) or model.overrides_statement():
        return
    if not all(type(part.net) is ResMLP and not part.y_width and is_as_built(part) for part in (encoder, decoder)):
        return
    width, cells = encoder.net.get_parameter("layers.0.weight").shape
    is_plain = cells == x[0].numel() and not (model.missing or model.config.grid)
    is_wide = model.latent <= width < cells <= MOST_CELLS and len(x) >= 4 * width
    if is_plain and is_wide and _start_encoder(encoder, x, model.latent):
        _start_decoder(decoder, x, encoder.encode(x, None)[0])


def _start_encoder(encoder: Encoder, x: Tensor, latent: int) -> bool:
    """The first layer gives the largest components, and the last takes the first of those as the posterior's mean.

    Returns False, and changes nothing, if the rows vary in too few directions.
    """
    first, *_, last = _layers(encoder)
    cells = encoder.scaler(x).flatten(1)
    variances, axes = (found.flip(-1)[..., : first.out_features] for found in torch.linalg.eigh(cells.T.cov()))
    if not variances[-1] > 1e-4 * variances[0]:
        return False
    spreads = variances ** ((1 - WHITENING) / 2)
    spreads /= spreads.square().mean().sqrt()
    first.weight.copy_((axes * spreads / variances.sqrt()).T)
    first.bias.copy_(-first.weight @ cells.mean(0))
    last.weight[:latent] = torch.eye(latent, len(spreads)).to(spreads) / spreads
    last.bias[latent : 2 * latent] = -1.2  # a narrow posterior, since the means already tell much
    return True


def _start_decoder(decoder: Bernoulli, x: Tensor, z: Tensor) -> None:
    """The last layer takes part of a Newton step from the cells' marginals, as a ridge regression."""
    *inner, last = _layers(decoder)
    hidden, chances = nn.Sequential(*inner)(z), decoder.baseline.sigmoid().flatten()
    wanted = (x.flatten(1).to(chances) - chances) / (chances * (1 - chances)).clamp(min=0.05)
    gram = hidden.T @ hidden / len(x) + 0.05 * torch.eye(last.in_features).to(hidden)
    last.weight.copy_(0.7 * torch.linalg.solve(gram, hidden.T @ wanted / len(x)).T)
    last.bias.zero_()


def _layers(part: Encoder | Bernoulli) -> list:
    return list(part.net.get_submodule("layers").children())
