"""Losses and gradients, against stock Pyro."""

import math

import pyro
import pytest
import torch
from helpers import fit, repeatably, rows, shake, tiny
from pyro.infer import RenyiELBO, Trace_ELBO, TraceMeanField_ELBO
from torch import nn
from torch.distributions import kl_divergence
from torch.testing import assert_close

from pyro_vae.inference.tracer import Tracer
from pyro_vae.training.objectives import Objective


def gradient(vae, loss):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(vae.parameters()))])


@pytest.mark.parametrize("encoder", ["diagonal", "full", "iaf"])
def test_loss_and_gradients_equal_stock_for_the_same_draws(encoder):
    vae, x = shake(tiny("maf", encoder)), rows()
    ours, stock = (
        repeatably(elbo.differentiable_loss, vae.model, vae.guide, x)
        for elbo in (Objective(Tracer(vae), torch.ones(())), Trace_ELBO())
    )
    assert_close(ours, stock)
    exact = torch.cat(
        [
            torch.full((p.numel(),), encoder == "iaf" or not name.startswith("encoder"))
            for name, p in vae.named_parameters()
        ]
    )
    assert_close(gradient(vae, ours)[exact], gradient(vae, stock)[exact], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("draws", "beta"), [(1, 1.0), (1, 0.4), (4, 1.0), (4, 0.4)])
@pytest.mark.parametrize(("prior", "encoder"), [("maf", "diagonal"), ("vamp", "full")])
def test_low_variance_gradients_have_the_plain_mean(prior, encoder, draws, beta):
    vae, x = shake(tiny(prior, encoder, net="mlp"), 0.2), rows(2).repeat(30_000, 1)
    ours = repeatably(
        Objective(Tracer(vae), torch.tensor(beta), draws, draws > 1).differentiable_loss, vae.model, vae.guide, x
    )
    q = vae.encoder(x)
    z = repeatably(q.rsample, (draws,))
    log_weights = vae.decoder(z).log_prob(x) + beta * (vae.prior().log_prob(z) - q.log_prob(z))
    plain = -(log_weights.logsumexp(0) - math.log(draws)).sum()
    assert_close(ours, plain)
    found, expected = gradient(vae, ours), gradient(vae, plain)
    assert 0 < (found - expected).norm() < 0.025 * expected.norm()


def test_iwae_equals_renyi():
    vae, x = shake(tiny("maf")), rows()
    stock = RenyiELBO(0, num_particles=5, vectorize_particles=True, max_plate_nesting=1)
    ours = repeatably(Objective(Tracer(vae), torch.ones(()), 5, True).differentiable_loss, vae.model, vae.guide, x)
    assert ours.item() == pytest.approx(repeatably(stock.loss, vae.model, vae.guide, x), rel=1e-5)


def test_fit_takes_the_step_that_the_mean_loss_gives():
    vae, x = shake(tiny("maf", "iaf", net="mlp")), rows(1).repeat(40_000, 1)  # mlp has no dropout
    vae.initialize(rows())
    expected = gradient(vae, Trace_ELBO().differentiable_loss(vae.model, vae.guide, x)) / len(x)
    before = nn.utils.parameters_to_vector(vae.parameters())
    fit(vae, x, epochs=1, batch_size=len(x), optimizer=lambda p: torch.optim.SGD(p, lr=1.0))
    assert (before - nn.utils.parameters_to_vector(vae.parameters()) - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    "options",
    [
        {"beta": 5.0, "warmup": 3},
        {"objective": ("iwae", {"samples": 8})},
        {"objective": RenyiELBO(0, num_particles=4)},
        {"objective": TraceMeanField_ELBO(), "beta": 0.1},
    ],
)
def test_reported_loss_is_the_unweighted_elbo(options):
    vae, x = shake(tiny()), rows(4000)
    history, report = fit(vae, x, val=x, epochs=1, batch_size=2000, lr=1e-9, **options), vae.evaluate(x)
    assert [*history.train_loss, *history.val_loss] == pytest.approx([-report.elbo] * 2, abs=0.1)
    assert history.kl[0] == pytest.approx(report.kl, abs=0.1)
    assert fit(vae, x, epochs=3, batch_size=400, lr=0.01, **options).train_loss[-1] < history.train_loss[0] - 0.2
    assert not list(pyro.get_param_store().keys())


@pytest.mark.parametrize(
    "objective", ["elbo", Trace_ELBO(), TraceMeanField_ELBO()], ids=["ours", "stock", "mean field"]
)
def test_beta_weighs_the_kl_term_alone(objective):
    vae, x = shake(tiny(net="mlp").initialize(rows()), 0.2), rows(1).repeat(40_000, 1)
    q = vae.encoder(x)
    loss = 4 * kl_divergence(q, vae.prior()) - vae.decoder(q.rsample()).log_prob(x)
    expected, before = gradient(vae, loss.mean()), nn.utils.parameters_to_vector(vae.parameters())
    fit(
        vae,
        x,
        epochs=1,
        batch_size=len(x),
        beta=4.0,
        objective=objective,
        optimizer=lambda p: torch.optim.SGD(p, lr=1.0),
    )
    assert (before - nn.utils.parameters_to_vector(vae.parameters()) - expected).norm() < 0.03 * expected.norm()
