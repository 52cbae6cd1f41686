"""Parts that would give a false number or a false gradient."""

import math

import pyro.distributions as dist
import pytest
import torch
from helpers import OwnEncoder, Student, fit, repeatably, rows, shake, tiny
from pyro.infer import TraceMeanField_ELBO
from torch import distributions as td
from torch import nn

from pyro_vae.distributions import to_pyro
from pyro_vae.inference.tracer import Tracer
from pyro_vae.training.objectives import Objective


class Encoder(nn.Module):
    """`make` turns two numbers for each latent into the posterior."""

    def __init__(self, make, latent=2):
        super().__init__()
        self.make, self.linear = make, nn.Linear(6, 2 * latent)

    def forward(self, x):
        return self.make(*self.linear(x).chunk(2, -1))


class Prior(nn.Module):
    def __init__(self, distribution):
        super().__init__()
        self.distribution = distribution

    def forward(self):
        return self.distribution


def cells(distribution):
    return td.Independent(distribution, 1)


class StraightThroughBernoulli(td.Bernoulli):
    has_rsample = True

    def rsample(self, shape=()):
        return self.sample(shape) + (self.probs - self.probs.detach())


@pytest.mark.parametrize(
    ("make", "prior"),
    [
        (lambda a, _: td.OneHotCategoricalStraightThrough(logits=a), td.OneHotCategorical(torch.tensor([0.2, 0.8]))),
        (lambda a, _: cells(StraightThroughBernoulli(logits=a)), cells(td.Bernoulli(torch.tensor([0.2, 0.5])))),
        (lambda a, _: cells(td.Bernoulli(logits=a)), cells(td.Bernoulli(torch.tensor([0.2, 0.5])))),
        (lambda a, b: cells(td.Uniform(a, a + b.exp())), cells(td.Normal(torch.zeros(2), 1))),
    ],
    ids=["one-hot", "straight-through", "discrete", "uniform"],
)
def test_beta_weighs_the_exact_gradient_of_the_kl(make, prior):
    vae, x = tiny(Prior(prior), Encoder(make)), rows(2).repeat(30_000, 1)
    weight = vae.encoder.linear.bias
    prior = prior.expand((len(x),))
    losses = [
        repeatably(Objective(Tracer(vae), torch.tensor(beta), 2).differentiable_loss, vae.model, vae.guide, x)
        for beta in (2.0, 1.0)
    ]
    q = vae.encoder(x)
    if isinstance(q, td.OneHotCategorical):
        q = td.OneHotCategorical(logits=q.logits)
    found, exact = (
        torch.autograd.grad(v, weight)[0] / len(x) for v in (losses[0] - losses[1], td.kl_divergence(q, prior).sum())
    )
    torch.testing.assert_close(found, exact, atol=0.015, rtol=0)
    assert exact.abs().max() > 0.1


class Inflated(td.Independent):
    def log_prob(self, value):
        return super().log_prob(value) + 0.9


NORMAL = cells(td.Normal(torch.zeros(2), 1))


@pytest.mark.parametrize(
    ("prior", "make", "message"),
    [
        (NORMAL, lambda a, _: td.Dirichlet(a.exp()), "support"),
        (NORMAL, lambda a, _: td.OneHotCategoricalStraightThrough(logits=a), "support"),
        (NORMAL, lambda a, _: dist.Delta(a, event_dim=1), "Delta"),
        (cells(td.Exponential(torch.ones(2))), lambda a, _: cells(td.Normal(a, 1)), "support"),
        (td.Dirichlet(torch.ones(2)), lambda a, _: cells(td.Normal(a, 1)), "support"),
        (Inflated(NORMAL.base_dist, 1), lambda a, _: cells(td.Normal(a, 0.01)), "not normalised"),
        (
            NORMAL,
            lambda a, _: type("Deflated", (Inflated,), {"log_prob": lambda s, v: -9 + 0 * v.sum(-1)})(
                td.Normal(a, 1), 1
            ),
            "KL term is -",
        ),
    ],
)
def test_evaluate_gives_no_false_bound(prior, make, message):
    vae = tiny(Prior(prior), Encoder(make))
    with pytest.raises(ValueError, match=message):
        vae.evaluate(rows())
    if message == "support":
        with pytest.raises(ValueError, match=message):
            fit(vae, rows())


@pytest.mark.parametrize(
    ("prior", "make"),
    [
        (NORMAL, lambda a, _: cells(td.LogNormal(a, 1))),
        (NORMAL, lambda a, _: cells(td.Normal(0 * a, 1))),
        (cells(td.Cauchy(torch.zeros(2), 1e-3)), lambda a, _: cells(td.Normal(a, 1))),
        (cells(td.Gamma(torch.ones(2), 1)), lambda a, _: cells(td.LogNormal(a, 1))),
    ],
)
def test_sound_pairs_are_evaluated(prior, make):
    assert tiny(Prior(prior), Encoder(make)).evaluate(rows()).kl > -1e-6


def test_the_mean_field_elbo_finds_closed_forms_behind_the_adapter():
    vae, x = shake(tiny(Prior(NORMAL), OwnEncoder)), rows()
    q = vae.encoder(x)
    exact = td.kl_divergence(q, NORMAL).sum() - vae.decoder(repeatably(q.rsample)).log_prob(x).sum()
    assert repeatably(TraceMeanField_ELBO().loss, vae.model, vae.guide, x) == pytest.approx(exact.item(), rel=1e-6)
    with pytest.raises(NotImplementedError):
        td.kl_divergence(to_pyro(q), to_pyro(Student(2)()))


def no_formula(loc, scale):
    return td.TransformedDistribution(cells(td.Normal(loc, scale)), [td.AffineTransform(0, 1, event_dim=1)])


@pytest.mark.parametrize(
    ("prior", "make", "active"),
    [
        (cells(td.Normal(torch.zeros(32), 1)), lambda a, _: no_formula(0 * a, 1), 0),
        (cells(td.Normal(torch.zeros(32), 50)), lambda a, _: cells(td.Normal(a * 3, 50)), 0),
        (cells(td.Normal(torch.zeros(32), 1e-3)), lambda a, _: no_formula(1e-3 * a * (torch.arange(32) < 5), 1e-4), 5),
        (td.Dirichlet(torch.ones(32)), lambda a, _: td.Dirichlet(100 * a.exp()), 32),
    ],
    ids=["ignores x", "wide", "narrow", "simplex"],
)
def test_active_units_do_not_depend_on_the_scale(prior, make, active):
    report = tiny(Prior(prior), Encoder(make, 32), latent=32).evaluate(rows(3000), 2)
    assert report.active_units == active and ("collapsed" in repr(report)) == (not active) and math.isfinite(report.kl)


def test_a_delta_posterior_is_named():
    with pytest.raises(ValueError, match="Delta, a single point with no density"):
        tiny(encoder=Encoder(lambda a, _: dist.Delta(a, event_dim=1))).log_prob(rows())
