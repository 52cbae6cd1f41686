"""Rows of counts as a total, and the way in which that is shared out among the columns."""

from typing import Any

import pyro.distributions as dist
import torch
import torch.nn.functional as F
from torch import Size, Tensor
from torch.distributions import constraints

from .likelihoods import log_logistic_mass, precise

FLOOR = 3  #: the least second parameter of a beta, from which on Stirling's series holds to five digits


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

    def expand(self, batch_shape: Any, _instance: Any = None) -> "CountRows":
        return CountRows(self.shares.expand(*batch_shape, -1), self.dispersion, self.totals, self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        x, shares = self._flat(value), self.shares
        if not torch.is_grad_enabled():  # the value cancels at large counts, though its gradient does not
            x, shares = precise(x, shares)
        total, (a, b) = x.sum(-1), self._betas(shares)
        orders = (total + 1).lgamma() - (x + 1).lgamma().sum(-1)
        found = orders + _LogBetaRatio.apply(a, b, x[..., :-1], _sum_of_later(x))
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
        a, b = self._betas(precise(self.shares)[0].expand(*shape, -1))
        odds = torch._standard_gamma(a) / torch._standard_gamma(b)
        left = F.pad(-odds.log1p().cumsum(-1), (1, 0)).exp()
        shares = left * F.pad(odds / (1 + odds), (0, 1), value=1)
        return self._as_row(_share_out(self.totals.sample(shape).to(shares), shares).to(self.shares.dtype))

    def _betas(self, shares: Tensor) -> tuple[Tensor, Tensor]:
        """The two parameters for each column but the last, which takes all that is left."""
        odds = shares[..., :-1] / _sum_of_later(shares)
        a = torch.add(self.dispersion[:-1], odds, alpha=FLOOR)
        return a, a / odds

    def _flat(self, x: Tensor) -> Tensor:
        return x.flatten(-len(self.event_shape)).to(self.shares.dtype)

    def _as_row(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, self.event_shape)


def _sum_of_later(x: Tensor) -> Tensor:
    """For each column but the last, the sum of those after it. Taken from the end, it keeps its digits."""
    return x[..., 1:].flip(-1).cumsum(-1).flip(-1)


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


class _LogBetaRatio(torch.autograd.Function):
    """The sum over the last axis of log B(a + x, b + later) − log B(a, b).

    Six log-gammas would be slow, and would cancel to nothing where b is in the millions, as for a rare gene.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, x: Tensor, later: Tensor) -> Tensor:
        ctx.save_for_backward(a, b, x, later)
        a, b, x, later = torch.broadcast_tensors(a, b, x, later)
        grown = a + x
        # Γ(a + 2) = a (a + 1) Γ(a) moves a small `a` to where the series holds.
        shift = (torch.addcmul(a, a, a).div_(torch.addcmul(grown, grown, grown))).log_()
        return shift.add_(_log_rise(a + 2, x)).add_(_log_rise(b, a)).sub_(_log_rise(b + later, grown)).sum(-1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        a, b, x, later = torch.broadcast_tensors(*ctx.saved_tensors)
        grown = a + x
        by_b = _digamma_rise(b, a).sub_(_digamma_rise(b + later, grown))
        shift = (a + 0.5).div_(torch.addcmul(a, a, a)).sub_((grown + 0.5).div_(torch.addcmul(grown, grown, grown)))
        by_a = _digamma_rise(a + 2, x).add_(shift, alpha=2).sub_(_digamma_rise(a + b, x + later))
        return by_a.mul_(grad[..., None]), by_b.mul_(grad[..., None]), None, None


def _log_rise(u: Tensor, step: Tensor) -> Tensor:
    """log Γ(u + step) − log Γ(u) by Stirling's series, for u of 2 or more."""
    end = u + step
    main = (step / u).log1p_().mul_(u - 0.5).addcmul_(step, end.log().sub_(1))
    start, end = u.reciprocal(), end.reciprocal_()
    return main.add_(end - start, alpha=1 / 12).sub_(end.pow_(3).sub_(start.pow_(3)), alpha=1 / 375)


def _digamma_rise(u: Tensor, step: Tensor) -> Tensor:
    """ψ(u + step) − ψ(u), from ψ(u) ≈ log(u − ½) + 1 / (24 (u − ½)²)."""
    start = u - 0.5
    main = (step / start).log1p_()
    return main.add_((start + step).pow_(-2).sub_(start.pow_(-2)), alpha=1 / 25)
