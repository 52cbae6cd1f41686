"""The log-probability with which a row's total is shared out, and its gradient. Most of a step's time goes here."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

FLOOR = 3  #: the least second parameter of a beta, from which on Stirling's series holds to five digits
RARE = 50  #: a gene is rare if its beta's second parameter is this many times the first, and this large


def sum_of_later(x: Tensor) -> Tensor:
    """For each column but the last, the sum of those after it. Taken from the end, it keeps its digits."""
    return x.flip(-1).cumsum(-1).flip(-1)[..., 1:]


def betas(odds: Tensor, dispersion: Tensor) -> tuple[Tensor, Tensor]:
    """The two parameters for each column but the last, from its odds against all later ones."""
    a = torch.add(dispersion[:-1], odds, alpha=FLOOR)
    return a, a / odds


class LogShares(torch.autograd.Function):
    """The sum, over all columns but the last, of log B(a + x, b + the later counts) − log B(a, b) − log x!."""

    @staticmethod
    def forward(ctx: Any, shares: Tensor, dispersion: Tensor, x: Tensor) -> Tensor:
        own, others = shares[..., :-1], sum_of_later(shares)
        odds = own / others
        a, b = betas(odds, dispersion)
        suits_numpy = x.is_cpu and x.dtype != torch.bfloat16
        terms: Any = torch.ops.pyro_vae.beta_terms if suits_numpy else _terms
        value, *slopes = terms(*torch.broadcast_tensors(a, b, x[..., :-1], sum_of_later(x)), any(ctx.needs_input_grad))
        ctx.save_for_backward(own, others, odds, b, *slopes)
        return value.sum(-1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        own, others, odds, b, by_a, by_b = ctx.saved_tensors
        by_dispersion = grad.flatten() @ torch.addcdiv(by_a, by_b, odds).reshape(grad.numel(), -1)
        by_log_odds = (FLOOR - b).mul(by_b).addcmul_(odds, by_a, value=FLOOR).mul_(grad[..., None])
        by_shares = F.pad((by_log_odds / others).cumsum(-1).neg_(), (1, 0))
        by_shares[..., :-1].addcdiv_(by_log_odds, own)
        return by_shares, F.pad(by_dispersion, (0, 1)), None


def _terms(a: Tensor, b: Tensor, x: Tensor, later: Tensor, learns: bool) -> list[Tensor]:
    """Each column's term and, if it `learns`, the slopes in `a` and in `b`, which need the same logarithms.

    Seven log-gammas would be slow, and would cancel to nothing where b is in the millions, as for a rare gene. So each
    is Stirling's series, log Γ(v + ½) ≈ v log v − v − v / (24 v² + 1.28), and large terms are paired before they are
    added.
    """
    # The v of each log-gamma, before and after the counts. Γ(a + 2) = a (a + 1) Γ(a) keeps a small `a` in range.
    grown, own, rest = a + x, a + 1.5, b - 0.5
    own_after, rest_after, both = own + x, rest + later, rest + a
    both_after = rest_after + grown
    by_own, by_both = (own_after / own).log_(), (both_after / both).log_()
    gap, gap_after = (a / rest).log1p_(), (grown / rest_after).log1p_()
    small, small_after, count = torch.addcmul(a, a, a), torch.addcmul(grown, grown, grown), x + 2.5

    value = (small / small_after).mul_(x + 1).mul_(x + 2).div_(2).log_()
    value.addcmul_(own, by_own).addcmul_(rest, gap).addcmul_(rest_after, gap_after, value=-1)
    value.addcmul_(x, (own_after / both_after).div_(2.5).log_().add_(1)).addcmul_(a, by_both, value=-1)
    value.addcmul_(count, (count / 2.5).log_(), value=-1)

    by_a, by_b = by_own, gap
    if learns:
        by_a.sub_(by_both).addcdiv_(a + 0.5, small, value=2).addcdiv_(grown + 0.5, small_after, value=-2)
        by_b.sub_(gap_after)
    start = value.new_full((), 2.5)
    for before, after, gradients, sign in (
        (own, own_after, [by_a], 1),
        (rest, rest_after, [by_b], 1),
        (both, both_after, [by_a, by_b], -1),
        (start, count, [], -1),
    ):
        near, far = (torch.addcmul(value.new_full((), 1.28 / 24), v, v).reciprocal_() for v in (before, after))
        value.add_(torch.addcmul(before * near, after, far, value=-1), alpha=sign / 24)
        for gradient in gradients if learns else ():
            gradient.add_(far - near, alpha=sign / 25)
    return [value, by_a, by_b] if learns else [value]


def _terms_of_mostly_zeros(a: Tensor, b: Tensor, x: Tensor, later: Tensor, learns: bool) -> list[Tensor]:
    """`_terms`, but faster where most counts are zeros of rare genes, as in single cells.

    Such a term is −a log(1 + later / (b + (a − 1) / 2)), to within one part in 10,000.
    """
    is_other = (x.numpy(force=True) != 0) | (b.numpy() < a.clamp(min=1).mul_(RARE).numpy())
    others = torch.from_numpy(np.flatnonzero(is_other))  # torch takes six times as long
    if 2 * len(others) > x.numel():
        return [found.contiguous() for found in _terms(a, b, x, later, learns)]
    middle = torch.add(b, a, alpha=0.5).sub_(0.5)
    growth = later / middle
    logs = growth.log1p().neg_()
    results = [a * logs]
    if learns:
        by_b = growth.div_(middle.add_(later)).mul_(a)
        results += [logs.add_(by_b, alpha=0.5), by_b]
    exact = _terms(a.take(others), b.take(others), x.take(others), later.take(others), learns)
    return [found.flatten().scatter_(0, others, own).view(a.shape) for found, own in zip(results, exact, strict=True)]


# Its work depends on the values, so a recording must take it as one operation. A GPU would have to wait for them.
torch.library.define("pyro_vae::beta_terms", "(Tensor a, Tensor b, Tensor x, Tensor later, bool learns) -> Tensor[]")
torch.library.impl("pyro_vae::beta_terms", "cpu", _terms_of_mostly_zeros)
torch.library.register_fake(
    "pyro_vae::beta_terms", lambda a, b, x, later, learns: [a.new_empty(a.shape) for _ in range(3 if learns else 1)]
)
