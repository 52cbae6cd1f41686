"""The model and the guide under stock Pyro."""

import copy
import pickle

import pyro
import pytest
import torch
from helpers import DECODERS, PRIORS, Student, repeatably, rows, same_weights, shake, tiny
from pyro import infer, poutine
from pyro.infer.autoguide import AutoNormal
from torch.testing import assert_close


def stock_steps(vae, x, elbo=None, count=40):
    svi = infer.SVI(vae.model, vae.guide, pyro.optim.Adam({"lr": 0.02}), elbo or infer.Trace_ELBO())
    return [svi.step(x) for _ in range(count)]


def test_stock_svi_trains_several_models_with_nothing_cleared():
    first, x = tiny("maf"), rows(200)
    stock_steps(first, x, count=1)
    for vae in (tiny("maf"), copy.deepcopy(first), pickle.loads(pickle.dumps(first)), first):
        before, others = vae.evaluate(x).elbo, copy.deepcopy(first)
        stock_steps(vae, x)
        assert vae.evaluate(x).elbo > before + 0.5
        assert vae is first or same_weights(first, others)


@pytest.mark.parametrize(
    "elbo",
    [
        infer.TraceMeanField_ELBO(),
        infer.TraceGraph_ELBO(),
        infer.TraceEnum_ELBO(max_plate_nesting=1),
        infer.Trace_ELBO(3, vectorize_particles=True),
        infer.RenyiELBO(num_particles=3, vectorize_particles=True),
    ],
    ids=lambda elbo: type(elbo).__name__,
)
@pytest.mark.parametrize(("prior", "encoder"), [("normal", "diagonal"), ("maf", "full"), ("vamp", "iaf")])
@pytest.mark.filterwarnings("ignore:TraceEnum_ELBO found no")
def test_stock_elbos(prior, encoder, elbo):
    vae, x = tiny(prior, encoder), rows(400)
    expected = -vae.evaluate(x).elbo
    first = stock_steps(vae, x, elbo, 2)[0] / len(x)
    assert expected - 0.8 < first < expected + 0.3


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("prior", [*PRIORS, Student])
def test_predictive(prior, parallel):
    vae = tiny(prior)
    drawn = infer.Predictive(vae.model, num_samples=4, parallel=parallel)(n=3)
    assert drawn["z"].shape == (4, 3, 2) and drawn["x"].shape == (4, 3, 6)
    assert len(drawn["z"].unique()) == 24
    posterior = infer.Predictive(vae.model, guide=vae.guide, num_samples=4, parallel=parallel)(rows(5))
    assert posterior["z"].shape == (4, 5, 2)


@pytest.mark.parametrize("decoder", [name for name in DECODERS if name != "counts"])
def test_each_decoder_under_stock_svi_with_missing_cells(decoder):
    x = rows(decoder=decoder)
    x[::2, 0] = torch.nan
    vae = tiny(decoder=decoder, missing=True).initialize(x)
    assert torch.tensor(stock_steps(vae, x, count=3)).isfinite().all()


def test_nuts_finds_the_posterior_under_a_maf():
    vae, x = shake(tiny("maf")), rows(1)
    mcmc = infer.MCMC(infer.NUTS(vae.model, max_tree_depth=3), 250, 60, disable_progbar=True)
    mcmc.run(x)
    with torch.no_grad():
        z = vae.prior().sample((50_000,))
        expected = vae.decoder(z).log_prob(x).softmax(0) @ z
    assert_close(mcmc.get_samples()["z"].mean((0, 1)), expected, atol=0.35, rtol=0)


def test_an_autoguide_runs_with_a_flow():
    vae = tiny("maf")
    assert infer.Trace_ELBO().loss(vae.model, AutoNormal(vae.model), rows()) > 0


def test_a_priors_own_draw_is_scored_afresh():
    vae = shake(tiny("maf"))
    site = poutine.trace(vae.model).get_trace(n=3).nodes["z"]
    z = site["value"]
    found, expected = (torch.autograd.grad(d.log_prob(z).sum(), z)[0] for d in (site["fn"], vae.prior()))
    assert_close(found, expected)


def test_condition_equals_passing_x():
    vae, x = tiny("maf"), rows(5)
    passed = repeatably(poutine.trace(vae.model).get_trace, x)
    conditioned = repeatably(poutine.trace(poutine.condition(vae.model, {"x": x})).get_trace, n=5)
    assert_close(passed.log_prob_sum(), conditioned.log_prob_sum())


def test_a_tables_density_stays_put_in_train_mode():
    vae, z = tiny(decoder="gaussian"), torch.ones(2)
    assert vae.training and vae.decoder.net.layers[1].dropout and torch.equal(vae.decoder(z).mean, vae.decoder(z).mean)


def test_labels_reach_the_model():
    vae = tiny(classes=3)
    assert vae.model(y=torch.tensor([0, 2])).shape == (2, 6) and vae.model(y=1, n=4).shape == (4, 6)
    with pytest.raises(ValueError, match="from 0 to 2"):
        vae.guide(rows(2), torch.tensor([0, 3]))


@pytest.mark.parametrize("prior", list(PRIORS))
def test_render_model(prior):
    source = pyro.render_model(tiny(prior).model, (rows(),)).source
    assert "z -> x" in source and "batch" in source
