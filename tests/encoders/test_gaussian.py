"""Gaussian posteriors at extreme scales."""

import math

import pytest
import torch
from helpers import fit, repeatably, rows, shake, tiny
from torch.distributions import MultivariateNormal, Normal
from torch.testing import assert_close

from pyro_vae import VAE


@pytest.mark.parametrize("size", [0.02, 1.0])
@torch.no_grad()
def test_a_full_posterior_scores_many_points_as_float64_does(size):
    q = shake(VAE(encoder="full", shape=40), size).encoder(rows(5, (40,)))
    z = q.sample((200,))
    exact = torch.distributions.MultivariateNormal(q.loc.double(), scale_tril=q.scale_tril.double())
    plain = torch.distributions.MultivariateNormal(q.loc, scale_tril=q.scale_tril)
    ours, torchs = ((found.log_prob(z) - exact.log_prob(z.double())).abs().mean() for found in (q, plain))
    assert ours < 3 * torchs + 1e-4


@pytest.mark.parametrize("latent", [2, 16, 64])
@torch.no_grad()
def test_full_scores_its_own_draws_at_small_scales(latent):
    encoder = tiny(encoder="full", latent=latent).encoder
    encoder.net.layers[-1].bias[latent : 2 * latent] = -4
    encoder.net.layers[-1].bias[2 * latent :].normal_(0, 100)
    q = encoder(rows())
    z, noise = repeatably(q.rsample), repeatably(torch.randn, 40, latent)
    log_scale = q.scale_tril.diagonal(dim1=1, dim2=2).log()
    assert_close(q.log_prob(z), (Normal(0, 1).log_prob(noise) - log_scale).sum(1), atol=0.02, rtol=0)
    factor = q.scale_tril.double()
    assert_close(
        q.log_prob(z).double(), MultivariateNormal(q.loc.double(), factor @ factor.mT).log_prob(z), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("encoder", ["diagonal", "full", "iaf"])
@pytest.mark.parametrize("raw", [-100.0, 100.0])
def test_extreme_encoder_outputs_give_a_finite_loss(encoder, raw):
    vae = shake(tiny("maf", encoder, latent=16), 0.01)
    vae.encoder.net.layers[-1].bias.data.fill_(raw)
    history = fit(vae, rows())
    assert math.isfinite(history.train_loss[0]) and not any(history.skipped)
