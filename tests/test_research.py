"""Schedules, free bits, single latents, clusters and comparisons."""

import copy
import statistics

import numpy as np
import pandas as pd
import pytest
import torch
import zuko
from helpers import Student, captured_and_plain, fit, repeatably, rows, same_weights, shake, stop_at, tiny
from scipy import stats
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close
from torch.utils.data import DataLoader

from pyro_vae import VAE, compare, plot
from pyro_vae.inference.tracer import Tracer
from pyro_vae.training.objectives import Objective


def test_a_function_for_beta_equals_the_warmup_that_it_spells_out(replays):
    ramped, warmed = (repeatably(tiny) for _ in range(2))
    repeatably(fit, ramped, rows(), batch_size=8, beta=lambda done: 3 * min(1, 2 * done + 0.2))
    repeatably(fit, warmed, rows(), batch_size=8, beta=3, warmup=1)
    assert_close(ramped.state_dict(), warmed.state_dict())
    assert len(replays) == 20


def test_a_function_for_lr_is_the_rate_itself(replays):
    vae, states = tiny().initialize(rows()), []
    before = vae.decoder.net.layers[-1].bias.clone()
    keep = lambda model, _: states.append(copy.deepcopy(model))  # noqa: E731
    fit(vae, rows(), epochs=4, lr=lambda done: np.float32(0.125) * (done < 0.25), callbacks=keep)
    moved = (states[0].decoder.net.layers[-1].bias - before).abs()  # Adam's first step is the rate times a sign
    assert_close(moved, torch.full((6,), 0.125))
    assert same_weights(states[0], vae) and len(replays) == 4


def test_a_run_resumes_only_under_the_same_functions(tmp_path):
    options = {"epochs": 4, "lr": lambda done: 0.01 * (1 - done), "beta": lambda done: done, "free_bits": 0.1}
    repeatably(fit, whole := repeatably(tiny), rows(), **options)
    with pytest.raises(KeyboardInterrupt):
        repeatably(fit, repeatably(tiny), rows(), run_dir=tmp_path, callbacks=stop_at(2), **options)
    for name, other in {"lr": lambda done: 0.01, "beta": 1.0, "free_bits": 0}.items():
        with pytest.raises(ValueError, match=f"{name} was"):
            fit(tiny(), rows(), run_dir=tmp_path, resume=True, **options | {name: other})
    fit(resumed := tiny(), rows(), run_dir=tmp_path, resume=True, **options)
    assert same_weights(resumed, whole)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": lambda done: 0.9 - done}, r"beta\(0.901\) must be a non-negative"),
        ({"lr": lambda: 0.1}, "lr must be a number, or a function"),
        ({"lr": lambda done: None}, r"lr\(0\)"),
        ({"beta": lambda done: done, "warmup": 1}, "put the warmup into it"),
        ({"free_bits": -1}, "free_bits"),
        ({"free_bits": 1, "objective": "iwae"}, "leave out objective"),
        ({"free_bits": 1, "only": "prior"}, "free_bits"),
    ],
)
def test_bad_schedules_are_refused_before_the_first_step(options, message):
    vae = tiny()
    before = copy.deepcopy(vae)
    with pytest.raises((ValueError, TypeError), match=message):
        fit(vae, rows(), **options)
    assert same_weights(vae, before)


def exact_kl(vae, x):
    q = vae.encoder(x).base_dist
    return kl_divergence(Normal(q.loc, q.scale), Normal(0, 1)).mean(0)


def test_free_bits_floor_each_latents_kl():
    vae, x = shake(tiny(net="mlp", latent=4), 0.2), rows(4).repeat(20_000, 1)
    kl = exact_kl(vae, x)
    floor = float(kl.detach().sort().values[1:3].mean())
    losses = [
        repeatably(
            Objective(Tracer(vae), torch.tensor(beta), free_bits=floor).differentiable_loss, vae.model, vae.guide, x
        )
        for beta in (1.0, 0.0)
    ]
    found, expected = (losses[0] - losses[1]) / len(x), kl.clamp(min=floor).sum()
    assert_close(found, expected, atol=0.02, rtol=0)
    assert_close(
        *(torch.autograd.grad(v, vae.encoder.net.layers[-1].bias) for v in (found, expected)), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("prior", ["normal", "maf"])
def test_free_bits_keep_latents_in_use_and_the_replay(prior, monkeypatch):
    vae = tiny(prior)
    captured_and_plain(vae, rows(48), monkeypatch, free_bits=0.5)
    history = fit(vae, rows(200), epochs=40, lr=0.02, beta=50, free_bits=0.4)
    assert 0.5 < history.kl[-1] < 0.9


def test_kl_by_latent():
    vae, x = shake(tiny(latent=3), 0.2), rows()
    report = vae.evaluate(x, 3000)
    assert report.kl_by_latent == pytest.approx(exact_kl(vae, x).tolist(), abs=0.02)
    assert sum(report.kl_by_latent) == pytest.approx(report.kl) == report.kl_by_site["z"]
    assert len(tiny(Student).evaluate(x).kl_by_latent) == 2
    assert [tiny(**parts).evaluate(x).kl_by_latent for parts in ({"prior": "maf"}, {"encoder": "full"})] == [None] * 2


def test_decode():
    vae, z = tiny("maf", classes=["a", "b"]), torch.randn(5, 2)
    expected = vae.decoder(z, torch.eye(2)[1]).mean.detach()
    for given in (z, z.double().numpy(), z.tolist(), pd.DataFrame(z.numpy())):
        assert_close(vae.decode(given, "b"), expected)
    assert_close(vae.decode(z[0], y=["b"]), expected[:1])
    assert vae.decode(z[:0], "a").shape == (0, 6)
    for bad, message in [(z.T, "2 columns"), (z / 0, "infinity")]:
        with pytest.raises(ValueError, match=message):
            vae.decode(bad, "a")


def test_clusters_are_the_components_posterior():
    vae, x = shake(tiny("mixture"), 0.3), rows()
    z, components = vae.embed(x).numpy(), vae.prior().components
    root = components.scale[..., None] * components.factor.inverse()
    parameters = zip(vae.prior.logits.softmax(0), components.loc, root.mT @ root, strict=True)
    joint = np.stack([w.item() * stats.multivariate_normal(m.detach(), v.detach()).pdf(z) for w, m, v in parameters], 1)
    assert_close(vae.clusters(x), torch.tensor(joint / joint.sum(1, keepdims=True)).float())
    for prior, count in (("vamp", 5), (zuko.mixtures.GMM, 2)):
        assert_close(tiny(prior).clusters(x) @ torch.ones(count), torch.ones(40))
    with pytest.raises(ValueError, match="prior='mixture'"):
        tiny("maf").clusters(x)


class FirstAndThird(nn.Module):
    """Of three latents, the first and the third are two cells of a 2 by 2 image, and the second is unused."""

    def forward(self, value):
        if value.shape[-1] == 3:
            return torch.distributions.Independent(Normal(value[..., [0, 2, 0, 2]].unflatten(-1, (2, 2)), 0.1), 2)
        loc = torch.stack([value[..., 0, 0], 0 * value[..., 0, 0], value[..., 0, 1]], -1)
        return torch.distributions.Independent(Normal(loc, torch.tensor([0.5, 1, 0.1])), 1)


def test_a_traversal_varies_each_active_latent():
    vae = VAE("normal", FirstAndThird(), FirstAndThird(), shape=(2, 2), latent=3)
    image = plot.traversal(vae, torch.zeros(2, 2), 5).image
    tiles = np.asarray(image.resize((20, 8), 0)).reshape(2, 4, 5, 4)[:, 1, :, 1:3].astype(int)
    assert (np.diff(tiles[0, :, 1]) > 0).all() and (np.diff(tiles[1, :, 0]) > 0).all()
    assert np.ptp(tiles[0, :, 0]) == np.ptp(tiles[1, :, 1]) == 0
    table = tiny(decoder="gaussian", classes=2)
    fit(table, (rows(200, decoder="gaussian"), torch.arange(200) % 2), epochs=20, lr=0.02)
    assert plot.traversal(table, (torch.zeros(6), 1)).encode()


QUICK = {"epochs": 2, "progress": False, "samples": 5}


def test_compare_gives_what_a_loop_over_seeds_gives():
    train, test = (pd.DataFrame(rows(n, decoder="gaussian").numpy()) for n in (60, 30))
    variants = {"plain": {}, "<b>$β$</b>": {"prior": Student(6), "beta": 4}, "made": lambda: tiny(decoder="gaussian")}
    state = torch.get_rng_state()
    result = compare(variants, train, test, seeds=[3, 5], decoder="gaussian", **QUICK)
    assert torch.equal(state, torch.get_rng_state())
    losses = []
    for seed in (3, 5):
        torch.manual_seed(seed)
        fit(vae := VAE(Student(6), decoder="gaussian", shape=6), train, beta=4)
        torch.manual_seed(seed)
        losses.append(-vae.evaluate(test, 5).elbo)
    assert result.figures()["-ELBO"]["<b>$β$</b>"] == losses
    assert f"{statistics.mean(losses):.2f} ± {statistics.stdev(losses):.2f}" in repr(result)
    assert "<b>" not in result._repr_html_() and result.plot().encode()


def test_compare_resumes(tmp_path):
    variants, train = {"a": {}, "A": {"prior": "maf"}, "../a": {"latent": 1}}, DataLoader(rows(40, (2, 3)), 8)
    whole, epochs = compare(variants, train, rows(9, (2, 3)), seeds=2, **QUICK), []

    def stop(*_):
        epochs.append(1)
        if len(epochs) == 5:
            raise KeyboardInterrupt

    options = {"seeds": 2, "run_dir": tmp_path / "runs", "callbacks": stop, **QUICK}
    with pytest.raises(KeyboardInterrupt):
        compare(variants, train, rows(9, (2, 3)), **options)
    assert compare(variants, train, rows(9, (2, 3)), **options).reports == whole.reports and len(epochs) == 12
    assert len({path.name.lower() for path in tmp_path.glob("runs/*")}) == 3 and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        ({"prior": "mfa"}, {}, "unknown prior"),
        ({"priors": "maf"}, {}, "priors, which neither VAE nor"),
        ({"lr": -1}, {}, "lr must be"),
        ({"classes": 2}, {}, "y is missing"),
        ("maf", {}, "dict of arguments"),
        ({}, {"seeds": [1, 1]}, "seeds"),
    ],
)
def test_compare_refuses_before_it_trains(last, options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        compare({"fine": {}, "last": last}, rows(), rows(), run_dir=tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"types": {"b": "ignore"}}, r"columns \['b'\]"),
        ({"types": {"b": "category"}}, "different values"),
        ({"decoder": "poisson"}, "a probability"),
    ],
)
def test_compare_refuses_likelihoods_of_different_things(other, cause):
    frame = pd.DataFrame(5 + rows(60, (3,), "counts").numpy(), columns=list("abc"))
    with pytest.raises(ValueError, match=f"'plain' and 'other' cannot be compared.*{cause}"):
        compare({"plain": {}, "other": other}, frame, frame)


def test_a_variant_that_fails_is_named_and_costs_no_other():
    variants = {"broken": {"callbacks": lambda *_: 1 / 0}, "fine": {}}
    with pytest.warns(UserWarning, match="'broken' failed under the seed [01]: ZeroDivisionError"):
        result = compare(variants, rows(), rows(9), seeds=2, **QUICK)
    assert result.reports["fine"] == compare({"fine": {}}, rows(), rows(9), seeds=2, **QUICK).reports["fine"]
    assert (
        list(result.failures["broken"]) == [0, 1] and "failed under 2 of 2" in repr(result) and result.plot().encode()
    )
