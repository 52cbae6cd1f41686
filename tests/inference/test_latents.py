"""Latents on a simplex, a sphere, a half-line or a lattice."""

import math
import runpy

import pyro.distributions as dist
import pytest
import torch
from helpers import ROOT, fit, rows, tiny
from torch import distributions as td
from torch import nn
from torch.distributions import constraints
from torch.testing import assert_close

from pyro_vae import VAE, export, plot, testing
from pyro_vae.inference.latents import Latent
from pyro_vae.registry import ENCODERS, PRIORS


@pytest.fixture
def sphere(monkeypatch):
    for registry in (PRIORS, ENCODERS):
        monkeypatch.setitem(registry, "sphere", None)  # so that it is removed afterwards
    return runpy.run_path(str(ROOT / "examples" / "sphere.py"))


class Prior(nn.Module):
    def __init__(self, latent, make, off=0.0):
        super().__init__()
        self.make, self.off = make, off
        self.register_buffer("a", torch.tensor([0.5, 1.0, 3.0]))

    def forward(self):
        distribution = self.make(self.a)
        inner = distribution.base_dist if type(distribution) is td.Independent else distribution
        inner.log_prob = lambda value, log_prob=inner.log_prob: log_prob(value) + self.off
        return distribution


def cells(distribution):
    return td.Independent(distribution, 1)


class Mixed(td.Distribution):
    """A real cell, a positive one and one between 0 and 1."""

    support = constraints.independent(
        constraints.cat([constraints.real, constraints.positive, constraints.unit_interval], -1, [1] * 3), 1
    )

    def __init__(self, a):
        super().__init__(event_shape=(3,), validate_args=False)
        self.cells = [td.Normal(a[0], a[1]), td.Gamma(a[0], a[2]), td.Beta(a[0], a[2])]

    def sample(self, shape=()):
        return torch.stack([cell.sample(shape) for cell in self.cells], -1)

    def log_prob(self, value):
        return sum(cell.log_prob(column) for cell, column in zip(self.cells, value.unbind(-1), strict=True))


SOUND = {
    "dirichlet": td.Dirichlet,
    "sparse dirichlet": lambda a: td.Dirichlet(0.4 + 0 * a),
    "logistic normal": lambda a: td.LogisticNormal(a[:2], a[:2]),
    "projected normal": dist.ProjectedNormal,
    "gamma": lambda a: cells(td.Gamma(a / 2, a)),
    "beta": lambda a: cells(td.Beta(a, a.flip(0))),
    "half normal": lambda a: cells(td.HalfNormal(a)),
    "uniform": lambda a: cells(td.Uniform(a, 3 * a)),
    "pareto": lambda a: cells(td.Pareto(a, 1 + a)),
    "mixed cells": Mixed,
    "bernoulli": lambda a: cells(td.Bernoulli(logits=a)),
    "binomial": lambda a: cells(td.Binomial(4 * a, logits=a)),
    "categorical": lambda a: cells(td.Categorical(logits=a * a[:, None])),
    "one-hot": lambda a: td.OneHotCategorical(logits=a),
    "multinomial": lambda a: td.Multinomial(30, logits=a),
}


@pytest.mark.parametrize("name", SOUND)
def test_the_check_tells_right_densities_from_wrong_on_any_support(name):
    testing.check_prior((Prior, {"make": SOUND[name]}), 3)
    with pytest.raises(AssertionError, match="not normalised"):
        testing.check_prior((Prior, {"make": SOUND[name], "off": 0.3}), 3)


@pytest.mark.parametrize("make", [lambda a: td.Dirichlet(a / 20), lambda a: cells(td.Beta(a / 10, a / 10))])
@pytest.mark.filterwarnings("ignore:the draws lie too near")
def test_mass_at_the_edge_of_float32_is_not_called_wrong(make):
    testing.check_prior((Prior, {"make": make}), 3)


def test_draws_outside_the_declared_support_are_named():
    def make(a):
        return cells(type("Claims", (td.Normal,), {"support": constraints.positive})(a, a))

    with pytest.raises(AssertionError, match="outside its support"):
        testing.check_prior((Prior, {"make": make}), 3)


class Encoder(nn.Module):
    def __init__(self, shape, latent, make):
        super().__init__()
        self.make, self.linear = make, nn.Linear(shape[0], latent)

    def forward(self, x):
        return self.make(3 * self.linear(x).tanh())


@pytest.mark.parametrize(
    ("prior", "posterior"),
    [
        ("dirichlet", lambda h: td.Dirichlet(1 + h.exp())),
        ("projected normal", dist.ProjectedNormal),
        ("gamma", lambda h: cells(td.LogNormal(h, 0.5 + 0 * h))),
        ("bernoulli", lambda h: cells(td.Bernoulli(logits=h))),
        ("one-hot", lambda h: td.OneHotCategoricalStraightThrough(logits=h)),
    ],
)
def test_embed_and_interpolate_stay_on_the_support(prior, posterior):
    encoder = (Encoder, {"make": posterior})
    testing.check_encoder(encoder, latent=3)
    vae, x, seen = tiny((Prior, {"make": SOUND[prior]}), encoder, latent=3), rows(200), []
    fit(vae, x, epochs=5, lr=0.02)
    values, z = vae.prior().support, vae.embed(x)
    assert values.check(z).all() and vae.evaluate(x).kl > 0
    assert_close(vae.decode(z), vae.reconstruct(x))
    assert plot.latent(vae, x).encode()
    with vae.decoder.register_forward_pre_hook(lambda _, z: seen.append(z[0])):
        vae.interpolate(torch.zeros(6), torch.ones(6), 7)
    assert len(seen[-1]) == 7 and values.check(seen[-1]).all()


@pytest.mark.parametrize(("end", "angle"), [([0.0, 1, 0], 90), ([-1.0, 0, 0], 180), ([1.0, 0, 0], 0)])
def test_the_way_over_a_sphere_is_a_great_circle_at_even_speed(end, angle):
    start, end = torch.tensor([[1.0, 0, 0]]), torch.tensor([end])
    way = Latent(3, 3, "sphere").between(start, end, torch.linspace(0, 1, 7)[:, None])
    assert_close(way.norm(dim=1), torch.ones(7))
    assert_close(way[:, 0], torch.linspace(0, math.radians(angle), 7).cos())
    assert_close(way[-1:], end)


def test_the_sphere_example(sphere, tmp_path):
    for latent in (2, 3, 6):
        testing.check_prior("sphere", latent)
        testing.check_encoder("sphere", latent=latent)
    vae, x = tiny("sphere", "sphere", latent=3), rows(200)
    assert vae.prior().log_prob(torch.tensor([0.0, 0, 1])).item() == pytest.approx(-math.log(4 * math.pi))
    fit(vae, x, epochs=30, lr=0.02)
    vae = VAE.load(vae.save(tmp_path / "model"))
    assert_close(vae.embed(x).norm(dim=1), torch.ones(200))
    with torch.no_grad():
        z = nn.functional.normalize(torch.randn(200_000, 1, 3), dim=-1)
        exact = vae.decoder(z).log_prob(x[:4]).exp().mean(0).log()
    assert_close(vae.log_prob(x[:4], 20_000), exact, atol=0.05, rtol=0)
    assert export.onnx(vae, tmp_path / "encoder.onnx", "encoder").exists()
