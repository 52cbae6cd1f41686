"""The flow that is trained by a loss of its own."""

import math

import pytest
import torch
from helpers import fit, rows, same_weights, shake, tiny
from torch.testing import assert_close

from pyro_vae import VAE, priors


def test_the_divergence_equals_autograds():
    field = shake(priors.FlowMatching(5, 16, context=2).double(), 0.3).field
    u, time, y = torch.randn(5).double(), torch.rand(1).double(), torch.randn(2).double()
    jacobian = torch.autograd.functional.jacobian(lambda u: field(u, time, y, None), u)
    assert_close(field.scorer()(u, time, y, None, 1)[1], jacobian.trace())


def test_on_a_grid_the_density_is_a_close_bound_on_that_of_the_sampler():
    prior = shake(priors.FlowMatching(147, 8, grid=(3, 7, 7), steps=4).double(), 0.05)
    noise, push = torch.randn(147).double(), prior().transform.inv
    jacobian = torch.autograd.functional.jacobian(push, noise, vectorize=True)
    exact = torch.distributions.Normal(0, 1).log_prob(noise).sum() - jacobian.slogdet()[1]
    with torch.no_grad():
        errors = prior().log_prob(push(noise).expand(400, -1)) - exact
    assert -1.2 * errors.var() < errors.mean() < 0 and errors.exp().mean() < 1.05


def test_flow_matching_learns_two_moons_and_its_density_integrates_to_one():
    def moons(count):
        angle, side = math.pi * torch.rand(count), torch.randint(2, (count, 1)) * 2 - 1
        return 40 + 8 * (side * torch.stack([angle.cos() + 0.5, angle.sin() - 0.25], 1) + 0.1 * torch.randn(count, 2))

    prior = priors.FlowMatching(2, 64)
    with torch.no_grad():
        prior.loc += 38
    optimizer = torch.optim.Adam(prior.parameters(), 0.01)
    for step in range(1200):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / 1200)
        optimizer.zero_grad()
        prior.loss(moons(256)).mean().backward()
        optimizer.step()
    with torch.no_grad():
        ticks, z = torch.linspace(15, 65, 201), moons(2000)
        points = torch.cartesian_prod(ticks, ticks)
        mass = prior().log_prob(points).exp() * 0.25**2
        gaussian = torch.distributions.MultivariateNormal(z.mean(0), z.T.cov())
        assert float(mass.sum()) == pytest.approx(1, abs=5e-3)
        assert_close(prior().sample((20_000,)).T.cov(), points.T.cov(aweights=mass), atol=0.5, rtol=0.03)
        assert prior().log_prob(z).mean() > gaussian.log_prob(z).mean() + 0.7


def test_flow_matching_on_a_trained_model():
    vae, x = tiny(), rows(400)
    fit(vae, x, epochs=20, lr=0.02, beta=0.1)
    other = vae.with_prior(("flow_matching", {"width": 32}))
    history = fit(other, x, val=rows(401), only="prior", epochs=80, lr=0.02)
    assert same_weights(other.encoder, vae.encoder) and history.val_loss[-1] < history.val_loss[0]
    assert other.evaluate(x).elbo > vae.evaluate(x).elbo + 0.2


def test_evaluate_under_flow_matching_agrees_with_quadrature():
    vae, x = VAE(("flow_matching", {"width": 16}), shape=6, latent=1), rows(200)
    fit(vae, x, epochs=30, lr=0.01, beta=0.3)
    z = torch.linspace(-10, 10, 2001)[:, None, None]
    with torch.no_grad():
        log_prior = vae.prior().log_prob(z)
        exact = (log_prior + vae.decoder(z).log_prob(x[:9])).exp().sum(0).mul(0.01).log().mean()
    assert float(log_prior.exp().sum()) * 0.01 == pytest.approx(1, abs=1e-3)
    assert vae.evaluate(x[:9], 10_000).log_likelihood == pytest.approx(float(exact), abs=0.05)
