"""Rows of counts as a total, and the way in which that is shared out among the columns."""

from typing import Any

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Size, Tensor
from torch.distributions import constraints

from ...distributions.likelihoods import log_logistic_mass
from .likelihoods import precise
from .shares import LogShares, betas, sum_of_later


class Totals:
    """A mixture of logistics over log(total + ½), rounded to a count. Each tensor ends in an axis of components."""

    def __init__(self, logits: Tensor, loc: Tensor, scale: Tensor):
        self.logits, self.loc, self.scale = logits, loc, scale

    def log_prob(self, total: Tensor) -> Tensor:
        total = total[..., None]
        # The count n has the stretch from log n to log(n + 1), and zero has all that lies below.
        length = torch.where(total > 0, total.clamp(min=1).reciprocal().log1p(), 1e3) / self.scale
        stop = (total.log1p() - self.loc) / self.scale
        return (self.logits.log_softmax(-1) + log_logistic_mass(stop - length, stop, length)).logsumexp(-1)

    @property
    def typical(self) -> Tensor:
        """The geometric mean. A total's tail is too heavy for its mean to be of use."""
        return (self.logits.softmax(-1) * self.loc).sum(-1).exp()

    def sample(self, shape: Size) -> Tensor:
        logits, loc, scale = (t.expand(*shape, -1) for t in (self.logits, self.loc, self.scale))
        chosen = (logits - (-torch.rand_like(logits).log()).log()).argmax(-1, keepdim=True)
        logs = (loc + scale * torch.rand_like(loc).logit(1e-7)).gather(-1, chosen)
        return logs.squeeze(-1).clamp(max=30).exp().floor()


class CountRows(dist.TorchDistribution):
    """A total, of which each column in turn takes a beta-binomial share of what is left.

    That is the generalised Dirichlet-multinomial (Connor and Mosimann, 1969). A column with a small share is close to
    a negative binomial, with the variance m + m²/r for a mean m. Unlike those, the columns add up to the total.

    Args:
        shares: The expected share of each column, along the last axis. They sum to one.
        dispersion: Each column's r.
        totals: The distribution of the total.
        shape: That of a row.
    """

    arg_constraints: dict = {}  # noqa: RUF012

    def __init__(self, shares: Tensor, dispersion: Tensor, totals: Totals, shape: tuple[int, ...]):
        self.shares, self.dispersion, self.totals = shares, dispersion, totals
        super().__init__(shares.shape[:-1], Size(shape), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.nonnegative_integer, len(self.event_shape))

    def expand(self, batch_shape: Any, _instance: Any = None) -> CountRows:  # type: ignore[override]
        return CountRows(self.shares.expand(*batch_shape, -1), self.dispersion, self.totals, self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        x, shares = self._flat(value), self.shares
        if not torch.is_grad_enabled():  # the value cancels at large counts, though its gradient does not
            x, shares = precise(x, shares)
        total = x.sum(-1)
        found = (total + 1).lgamma() - (x[..., -1] + 1).lgamma() + LogShares.apply(shares, self.dispersion, x)
        return found.to(self.shares.dtype) + self.totals.log_prob(total.to(self.shares.dtype))

    @property
    def mean(self) -> Tensor:
        """The mean at a typical total."""
        return self._as_row(self.shares * self.totals.typical[..., None])

    def mean_like(self, x: Tensor) -> Tensor:
        """The mean at the totals of these rows."""
        return self._as_row(self.shares * self._flat(x).sum(-1, keepdim=True))

    def surprise(self, x: Tensor) -> Tensor:
        """Each count's squared error less its variance, in units that give a row's sum the same spread at any total."""
        mean = self._flat(self.mean_like(x))
        variance = mean * (1 - self.shares) + mean.square() / self.dispersion
        excess = ((self._flat(x) - mean).square() - variance) / (variance + 1)
        return self._as_row(excess / (1 + (variance / (variance + 1)).sum(-1, keepdim=True)).sqrt())

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = Size((*sample_shape, *self.batch_shape))
        expected = precise(self.shares)[0].expand(*shape, -1)
        a, b = betas(expected[..., :-1] / sum_of_later(expected), self.dispersion)
        odds = torch._standard_gamma(a) / torch._standard_gamma(b)
        left = F.pad(-odds.log1p().cumsum(-1), (1, 0)).exp()
        shares = left * F.pad(odds / (1 + odds), (0, 1), value=1)
        return self._as_row(_share_out(self.totals.sample(shape).to(shares), shares).to(self.shares.dtype))

    def _flat(self, x: Tensor) -> Tensor:
        return x.flatten(-len(self.event_shape)).to(self.shares.dtype)

    def _as_row(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, self.event_shape)


def _share_out(total: Tensor, shares: Tensor) -> Tensor:
    """A multinomial draw with a total for each row, by halving the columns. Torch's takes only one total."""
    count = shares.shape[-1]
    if count == 1:
        return total[..., None]
    pairs = F.pad(shares, (0, count % 2)).unflatten(-1, (-1, 2))
    joint = pairs.sum(-1)
    counts = _share_out(total, joint)
    first = torch.binomial(counts, (pairs[..., 0] / joint).nan_to_num(1))
    return torch.stack([first, counts - first], -1).flatten(-2)[..., :count]
