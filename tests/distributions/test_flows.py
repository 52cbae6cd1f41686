"""The flows' own inverses, against Zuko's."""

import pytest
import torch
from helpers import make_plan, repeatably, rows, shake
from torch.testing import assert_close

from pyro_vae import VAE, priors
from pyro_vae.distributions import flows
from pyro_vae.runtime import running


@pytest.mark.parametrize("options", [{}, {"randperm": True}, {"hidden_features": (3, 20)}, {"hidden_features": ()}])
@pytest.mark.parametrize("kind", [priors.MAF, priors.NSF])
def test_incremental_sampling_equals_zukos(kind, options):
    prior = shake(kind(7, **options), 0.05)
    with running(prior):
        found = repeatably(prior().sample, (3, 5))
    assert_close(found, repeatably(prior.flow().sample, (3, 5)), atol=1e-4, rtol=1e-4)


def test_the_lean_inverse_has_zukos_gradient_and_keeps_little(monkeypatch):
    vae, z = shake(VAE("vamp", "iaf", shape=6, latent=8)), torch.randn(16, 8)

    def measure():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            total = vae.prior().log_prob(z).sum()
        return torch.autograd.grad(total, list(vae.encoder.parameters())), sum(kept)

    found, lean = measure()
    monkeypatch.setattr(flows, "with_lean_inverse", lambda transform: transform)
    expected, full = measure()
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert lean < full / 4 and not make_plan(vae, rows()).captured


@pytest.mark.parametrize("kind", [priors.MAF, priors.NSF])
@torch.no_grad()
def test_incremental_sampling_with_a_context_equals_zukos(kind):
    prior, y = shake(kind(5, hidden_features=(12, 9), randperm=True, context=3), 0.1), torch.randn(4, 3)
    assert_close(repeatably(prior(y).sample, (2,)), repeatably(prior.flow(y).sample, (2,)), atol=1e-4, rtol=1e-4)
