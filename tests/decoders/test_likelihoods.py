"""The decoders' densities and point estimates."""

import math

import pytest
import torch
from helpers import fit, rows, shake, tiny
from scipy import integrate, stats
from torch import distributions as td
from torch import nn
from torch.testing import assert_close

from pyro_vae import VAE
from pyro_vae.distributions import likelihoods
from pyro_vae.domains.counts.likelihoods import NegativeBinomial, Poisson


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
    assert Poisson(mean).log_prob(x).tolist() == pytest.approx(expected, abs=1e-4)
    found = NegativeBinomial(torch.tensor(50.0), logits=(mean / 50).log()).log_prob(x)
    assert found.tolist() == pytest.approx(stats.nbinom.logpmf(x.double(), 50, 50 / (50 + mean.double())), abs=1e-3)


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
