"""The priors' densities, by quadrature."""

import pytest
import torch
from helpers import PRIORS, lattice, shake, tiny

from pyro_vae import VAE


@pytest.mark.parametrize("latent", [1, 2])
@pytest.mark.parametrize("prior", list(PRIORS))
@torch.no_grad()
def test_priors_integrate_to_one(prior, latent):
    z, log_cell = lattice(latent)
    mass = (shake(tiny(prior, latent=latent)).prior().log_prob(z) + log_cell).exp().sum()
    assert float(mass) == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("prior", ["mixture", "vamp"])
@torch.no_grad()
def test_two_modes_give_draws_from_both_and_none_between(prior):
    vae = VAE((prior, {"components": 2}), decoder="gaussian", shape=(1,), latent=1, net=("mlp", {"hidden": ()}))
    ends = torch.tensor([[-1.0], [1.0]])
    vae.decoder.net.layers[0].weight.fill_(1)
    if prior == "mixture":
        vae.prior.loc.copy_(20 * ends)
    else:
        vae.prior.inputs.values.copy_(ends)
        vae.prior.inputs.low.fill_(-1)
        vae.encoder.net.layers[0].weight.copy_(torch.tensor([[20.0], [0.0]]))
    x = vae.generate(2000)
    assert x.abs().min() > 10 and 0.45 < (x > 0).float().mean() < 0.55
