"""Densities, bounds and gradients against closed forms, quadrature, SciPy and stock Pyro."""

import math

import pyro
import pytest
import torch
from helpers import fit, repeatably, rows, shake, tiny
from pyro.infer import RenyiELBO, Trace_ELBO, TraceMeanField_ELBO
from scipy import integrate, stats
from torch import distributions as td
from torch import nn
from torch.distributions import Independent, MultivariateNormal, Normal, kl_divergence
from torch.testing import assert_close

from pyro_vae import VAE
from pyro_vae.distributions import likelihoods
from pyro_vae.inference.tracer import Tracer
from pyro_vae.registry import PRIORS
from pyro_vae.training.objectives import Objective


def lattice(latent, reach=12, count=401):
    ticks = torch.linspace(-reach, reach, count)
    return torch.cartesian_prod(*[ticks] * latent).reshape(-1, latent), latent * math.log(2 * reach / (count - 1))


@pytest.mark.parametrize("latent", [1, 2])
@pytest.mark.parametrize("prior", list(PRIORS))
@torch.no_grad()
def test_priors_integrate_to_one(prior, latent):
    z, log_cell = lattice(latent)
    mass = (shake(tiny(prior, latent=latent)).prior().log_prob(z) + log_cell).exp().sum()
    assert float(mass) == pytest.approx(1, abs=2e-3)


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


@pytest.mark.parametrize("logit", [-200.0, -20.0, -0.11, -0.05, 0.0, 1e-4, 3.0, 200.0])
def test_continuous_bernoulli_against_quadrature(logit):
    logits = torch.tensor(logit, requires_grad=True)
    d = likelihoods.ContinuousBernoulli(logits=logits)
    density = lambda x: d.log_prob(torch.tensor(x)).exp().item()  # noqa: E731
    assert integrate.quad(density, 0, 1, epsabs=1e-5)[0] == pytest.approx(1, abs=1e-4)
    mean = integrate.quad(lambda x: x * density(x), 0, 1, epsabs=1e-5)[0]
    assert d.mean.item() == pytest.approx(mean, abs=1e-4)
    assert d.sample((50_000,)).mean().item() == pytest.approx(mean, abs=5e-3)
    assert torch.autograd.grad(d.log_prob(torch.tensor(0.3)), logits)[0].item() == pytest.approx(0.3 - mean, abs=1e-3)


def test_counts_against_scipy():
    x, mean = torch.tensor([0.0, 3, 1_000_500]), torch.tensor([0.01, 5, 1e6])
    expected = stats.poisson.logpmf(x.double(), mean.double())
    assert likelihoods.Poisson(mean).log_prob(x).tolist() == pytest.approx(expected, abs=1e-4)
    found = likelihoods.NegativeBinomial(torch.tensor(50.0), logits=(mean / 50).log()).log_prob(x)
    assert found.tolist() == pytest.approx(stats.nbinom.logpmf(x.double(), 50, 50 / (50 + mean.double())), abs=1e-3)


@pytest.mark.parametrize("encoder", ["diagonal", "full", "iaf"])
@pytest.mark.parametrize("raw", [-100.0, 100.0])
def test_extreme_encoder_outputs_give_a_finite_loss(encoder, raw):
    vae = shake(tiny("maf", encoder, latent=16), 0.01)
    vae.encoder.net.layers[-1].bias.data.fill_(raw)
    history = fit(vae, rows())
    assert math.isfinite(history.train_loss[0]) and not any(history.skipped)


@pytest.mark.parametrize("shape", [(700,), (3, 30, 20)], ids=["columns", "pixels"])
def test_many_levels_in_pieces_equal_torchs_categorical(shape):
    ordered = ("categorical", {"ordered": True})
    decoder = shake(VAE(decoder=ordered, shape=shape, latent=2, net=("mlp", {"hidden": ()})).decoder)
    decoder.baseline.normal_()
    ours, x = decoder(torch.randn(2, 3, 2)).base_dist, torch.randint(256, (3, *shape)).float()
    stock = torch.distributions.Categorical(logits=ours.weights @ ours.curves + ours.baseline)
    found, wanted = ours.log_prob(x), stock.log_prob(x)
    assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    factors, weights = torch.randn_like(found), list(decoder.parameters())
    gradients = (torch.autograd.grad(value, weights, factors, retain_graph=True) for value in (found, wanted))
    assert_close(*gradients, atol=1e-3, rtol=1e-3)
    assert_close(ours.mean, stock.probs @ torch.arange(256.0), atol=1e-2, rtol=1e-4)


def test_256_levels_on_colour_images_get_a_full_batch():
    vae, x = VAE(decoder="categorical", shape=(3, 32, 32)), torch.zeros(1, 3, 32, 32).expand(100, -1, -1, -1)
    assert vae.trainer(x).plan.batch_size == 64


class Codes(nn.Module):
    """A user's decoder, whose `make` turns four logits for each cell into a distribution."""

    def __init__(self, make):
        super().__init__()
        self.make, self.linear = make, nn.Linear(2, 6 * 4)
        self.linear.bias.data = torch.tensor([0.0, -9, -9, 0]).repeat(6)

    def forward(self, z):
        return td.Independent(self.make(self.linear(z).unflatten(-1, (6, 4))), 1)


class OnlyMode(td.Distribution):
    support = td.constraints.integer_interval(0, 3)

    def __init__(self, logits):
        super().__init__(logits.shape[:-1], validate_args=False)
        inner = td.Categorical(logits=logits)
        self.log_prob, self.sample, self.likeliest = inner.log_prob, inner.sample, inner.mode

    @property
    def mode(self):
        return self.likeliest


def mixed_codes(logits):
    both = td.Categorical(logits=torch.stack([logits, logits / 2], -2))
    return td.MixtureSameFamily(td.Categorical(torch.ones(*logits.shape[:-1], 2)), both)


@pytest.mark.parametrize(
    "decoder",
    [
        lambda: ("categorical", {"levels": 4}),
        lambda: ("categorical", {"levels": 40}),
        lambda: Codes(lambda logits: td.Categorical(logits=logits)),
        lambda: Codes(OnlyMode),
        lambda: Codes(mixed_codes),
    ],
    ids=["few", "many", "torch's", "only a mode", "a mixture"],
)
def test_codes_are_never_averaged(decoder):
    vae, x = tiny(decoder=decoder(), missing=True), 3 * rows(300)
    fit(vae, x, epochs=30, lr=0.03)
    holed = x[:40].clone()
    holed[:, 0] = math.nan
    for found in (vae.generate(50), vae.reconstruct(x), vae.interpolate(x[0], x[1]), vae.impute(holed)):
        assert found.is_floating_point() and set(found.unique().tolist()) <= {0, 3}
    # The posterior's mode, from the likelihood of each completed row.
    odds = vae.log_prob(holed.nan_to_num(3), 3000) - vae.log_prob(holed.nan_to_num(0), 3000)
    clear = odds.abs() > 0.4
    assert clear.sum() > 20 and torch.equal(vae.impute(holed, 1000)[clear, 0], 3.0 * (odds[clear] > 0))


@pytest.mark.parametrize(("options", "shape"), [({}, (2, 3)), ({"levels": 4, "ordered": True}, (6,))])
def test_levels_in_order_keep_their_mean(options, shape):
    vae, z = shake(tiny(decoder=("categorical", options), shape=shape)), torch.randn(3, 2)
    probs = vae.decoder(z).base_dist.probs.detach()
    assert_close(vae.decode(z), probs @ torch.arange(float(probs.shape[-1])), atol=1e-3, rtol=1e-4)
