"""Decoders for cells between 0 and 1."""

from typing import Any

from torch import Tensor

from ..distributions import bound, likelihoods
from ..registry import register_decoder
from .base import Decoder, smoothed_mean


@register_decoder("bernoulli")
class Bernoulli(Decoder):
    """Cells that are 0 or 1."""

    def start(self, x: Tensor) -> Tensor:
        return smoothed_mean(x).logit()

    def cells(self, h: Tensor) -> Any:
        return likelihoods.Bernoulli(logits=h + self.baseline)


@register_decoder("continuous_bernoulli")
class ContinuousBernoulli(Bernoulli):
    """Cells from 0 to 1, such as grey pixels (Loaiza-Ganem and Cunningham, 2019)."""

    def cells(self, h: Tensor) -> Any:
        # With the natural parameter 2·sinh(a), the mean is close to sigmoid(a), so the network works on
        # the scale of ordinary logits. The bound lets a cell be no sharper than a 256-level pixel.
        grown = bound(h + self.baseline, 5.5).exp()
        return likelihoods.ContinuousBernoulli(logits=grown - 1 / grown)
