"""Likelihoods, against closed forms and quadrature."""

import pytest
import torch
from helpers import fit, lattice, rows, tiny
from scipy import stats
from torch import nn
from torch.distributions import Independent, MultivariateNormal, Normal
from torch.testing import assert_close

from pyro_vae import VAE
from pyro_vae.inference.tracer import Tracer


@pytest.mark.parametrize("capacity", [3000, 100_000])
@pytest.mark.parametrize(("encoder", "latent"), [("diagonal", 1), ("full", 2), ("iaf", 2)])
def test_log_prob_agrees_with_quadrature(encoder, latent, capacity, monkeypatch):
    vae, x = tiny("maf", encoder, latent=latent), rows(200)
    fit(vae, x, epochs=15, lr=0.01)
    monkeypatch.setattr(Tracer, "capacity", capacity)
    z, log_cell = lattice(latent)
    with torch.no_grad():
        joint = vae.prior().log_prob(z) + vae.decoder(z).log_prob(x[:5, None])
    assert_close(vae.log_prob(x[:5], 20_000), joint.logsumexp(1) + log_cell, atol=0.05, rtol=0)


W, NOISE = torch.tensor([[1.0, 0.8], [0.5, 0.9], [-1.0, -0.6]]), 0.5
PRECISION = torch.eye(2) + W.T @ W / NOISE**2
MARGINAL = MultivariateNormal(torch.zeros(3), W @ W.T + NOISE**2 * torch.eye(3))


class LinearDecoder(nn.Module):
    capturable = True

    def forward(self, z):
        return Independent(Normal(z @ W.T, NOISE), 1)


class TruePosterior(nn.Module):
    def forward(self, x):
        return MultivariateNormal(x @ W @ PRECISION.inverse() / NOISE**2, precision_matrix=PRECISION)


def test_log_prob_is_exact_with_the_true_posterior():
    vae, x = VAE(encoder=TruePosterior(), decoder=LinearDecoder(), shape=(3,)), MARGINAL.sample((50,))
    exact = MARGINAL.log_prob(x)
    assert_close(vae.log_prob(x, samples=1), exact, atol=1e-4, rtol=0)
    report = vae.evaluate(x, samples=7)
    assert [report.elbo, report.log_likelihood] == pytest.approx([float(exact.mean())] * 2, abs=1e-4)
    assert report.log_likelihood_se == pytest.approx(stats.sem(exact), rel=1e-3)


@pytest.mark.parametrize("encoder", ["full", "diagonal"])
def test_full_closes_the_gap_that_diagonal_leaves(encoder):
    vae = VAE(encoder=encoder, decoder=LinearDecoder(), shape=(3,), latent=2, net=("mlp", {"hidden": ()}))
    x = MARGINAL.sample((2000,))
    fit(vae, x, epochs=100, batch_size=250, lr=0.1)
    predicted = 0 if encoder == "full" else float(PRECISION.diag().log().sum() - PRECISION.logdet()) / 2
    assert float(MARGINAL.log_prob(x).mean()) - vae.evaluate(x).elbo == pytest.approx(predicted, abs=0.02)
