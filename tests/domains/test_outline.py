"""Images with two levels of latents: an outline, and a grid given that."""

import math

import pytest
import torch
from helpers import PRIORS, SMALL, fit, repeatably, shake
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import Adam
from sample_data import LIGHT, photos
from torch import nn
from torch.distributions import Independent, Normal
from torch.testing import assert_close

from pyro_vae import VAE, plot, testing
from pyro_vae.distributions import from_normal, to_normal

LATENT, CELLS = (3, (2, 4, 4)), 32


def small(**arguments):
    return VAE.from_data(photos(), **LIGHT | {"latent": LATENT, "encoder": ("outlined", {"width": 8})} | arguments)


@pytest.mark.parametrize("prior", [LIGHT["prior"], ("flow_matching", {"width": 8, "steps": 12})], ids=str)
def test_the_density_is_that_of_the_noise_that_draws(prior):
    vae = shake(small(prior=prior).double(), 0.05).eval()
    noise, push = torch.randn(35).double(), from_normal(vae.prior())
    z, jacobian = push(noise), torch.autograd.functional.jacobian(push, noise, vectorize=True)
    expected = Normal(0, 1).log_prob(noise).sum() - jacobian.slogdet()[1]
    assert_close(vae.prior().log_prob(z), expected, atol=1e-3, rtol=0)
    assert_close(to_normal(vae.prior())(z), noise, atol=1e-3, rtol=0)
    assert jacobian[:CELLS, CELLS:].abs().max() > 0 == jacobian[CELLS:, :CELLS].abs().max()


def test_the_default_has_an_outline_unless_a_plain_grid_is_asked_for():
    assert VAE.from_data(photos()).config.as_latent == (32, (10, 4, 8))
    assert VAE.from_data(photos(), latent=(5, 4, 4)).config.outline == 0
    assert VAE.from_data(photos(), encoder="iaf").config.as_latent == (10, 4, 8)
    with pytest.raises(ValueError, match="must be 'outlined'"):
        VAE("pyramid", shape=(16, 16), latent=LATENT)


def test_many_colour_images_get_flow_matching_unless_an_exact_density_is_needed():
    x = torch.randint(256, (500, 3, 16, 16), dtype=torch.uint8)

    def prior(data, **arguments):
        return VAE.from_data(data, **arguments).config.prior["name"]

    assert prior(x) == "flow_matching"
    others = prior(x[1:]), prior(x[:, :1]), prior(x, missing=True), prior(x, classes=2), prior(x, latent=(4, 4, 4))
    assert set(others) == {"pyramid"}


def test_an_estimated_density_gives_bounds_and_no_verb_weighs_by_it():
    x, y = photos(), torch.arange(12) % 2
    prior = "flow_matching", {"width": 4, "steps": 2}
    vae = small(prior=prior, latent=(3, (10, 4, 8)), classes=2, missing=True).initialize((x, y))
    # A new flow changes nothing, so the estimate has no noise.
    report, exact = (repeatably(m.evaluate, (x, y), 3) for m in (vae, vae.with_prior("normal")))
    assert report.kl == pytest.approx(exact.kl, rel=0.02)
    assert vae.evaluate((x, y)).samples == 1 and shake(vae, 0.05).log_prob(x).isfinite().all()
    assert torch.equal(vae.anomaly((x, y)), vae.anomaly((x, y)))
    for verb in (vae.predict, vae.impute):
        with pytest.raises(ValueError, match="only an estimate"):
            verb((x, y))
    assert math.isfinite(SVI(vae.model, vae.guide, Adam({}), Trace_ELBO()).step(vae.schema.to_tensor(x), y))


def test_the_outline_tells_what_a_picture_shows(digits):
    x = nn.functional.avg_pool2d(digits.x[:1200], 2).mul(255).byte()
    x = nn.functional.pad(x, (1, 1, 1, 1))
    vae = VAE.from_data(x, **LIGHT)
    fit(vae, x[:1000], epochs=6)
    z = vae.embed(x, short=True)
    assert_close(z, vae.embed(x)[:, -32:])
    assert (digits.y[torch.cdist(z[1000:], z[:1000]).argmin(1)] == digits.y[1000:1200]).float().mean() > 0.7
    assert vae.history.own_losses["encoder"][-1] > 0
    assert vae.evaluate(x[:1000], 1).elbo == pytest.approx(-vae.history.train_loss[-1], rel=0.05)
    assert plot.traversal(vae, x[0], 3).encode() and plot.latent(vae, x).encode()


class GridOnly(nn.Module):
    def __init__(self, latent, grid):
        super().__init__()
        self.loc = nn.Parameter(torch.ones(latent).reshape(grid))

    def forward(self):
        return Independent(Normal(self.loc, 2.0), 3)


@pytest.mark.parametrize("prior", [*PRIORS, GridOnly])
def test_any_prior_can_take_the_place_of_the_first(prior, tmp_path):
    vae = small(classes=2 * (prior is not GridOnly)).with_prior((prior, SMALL.get(prior, {})))
    y = None if prior is GridOnly else torch.arange(12) % 2
    assert math.isfinite(fit(vae, (photos(), y), only="prior", epochs=1).train_loss[-1])
    assert vae.generate(2, temperature=0.5).shape == (2, 16, 20, 3)
    if prior is GridOnly:
        z, loc = torch.randn(35), vae.prior.loc.flatten()
        assert_close(
            vae.run_prior().log_prob(z),
            Normal(loc, 2).log_prob(z[:CELLS]).sum() + Normal(0, 1).log_prob(z[CELLS:]).sum(),
        )
    else:
        assert VAE.load(vae.save(tmp_path / "model")).config.as_latent == LATENT


def test_an_interpolation_keeps_its_ends_and_the_size_of_their_noise():
    vae, (a, b) = shake(small(), 0.03), photos()[:2]
    seen = []
    vae.decoder.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    walk = vae.interpolate(a, b, 3)
    sizes = to_normal(vae.prior())(seen[-1])[:, :CELLS].norm(dim=1)
    assert_close(sizes[1], sizes[[0, 2]].mean(), rtol=1e-3, atol=0)
    assert_close(walk[[0, 2]], vae.reconstruct(photos()[:2]), atol=0.01, rtol=0)


def test_every_verb_under_flow_matching():
    testing.check_domain(photos(), **LIGHT | {"prior": ("flow_matching", {"width": 4, "steps": 1})})


def test_holes_and_real_values():
    x = torch.tensor(photos()).permute(0, 3, 1, 2) / 77
    x[::2, :, :3] = math.nan
    testing.check_domain(x, **LIGHT, encoder=("outlined", {"width": 8}))
