"""Which parts see `y`, and classes that have names."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import zuko
from helpers import PRIORS, SMALL, Student, captured_and_plain, fit, repeatably, rows, shake, tiny
from torch.testing import assert_close
from torch.utils.data import DataLoader

from pyro_vae import VAE, export, plot, testing
from pyro_vae.inference.relabelling import Relabelling
from pyro_vae.inference.tracer import Tracer
from pyro_vae.runtime import running

CONDITIONAL = ["normal", "maf", "nsf", "mixture", "vamp", "flow_matching"]
IDENTIFIABLE = {"conditioned": ("prior", "encoder")}
Y = torch.arange(240) % 3
X = (torch.eye(3).repeat(1, 2)[Y] + 0.6 * torch.rand(240, 6, generator=torch.Generator().manual_seed(0)) > 0.57).float()


@pytest.mark.parametrize("prior", [*CONDITIONAL, zuko.flows.NSF, zuko.mixtures.GMM, zuko.flows.NICE(2, 3)], ids=str)
def test_a_conditioned_prior_alone_steers_the_samples(prior, tmp_path):
    vae = tiny(prior, classes=3, net="mlp", **IDENTIFIABLE)
    fit(vae, (X, Y), epochs=60, lr=0.02, run_dir=tmp_path)
    assert vae.decoder.context is None
    vae = VAE.load(tmp_path / "model.safetensors", **({} if isinstance(prior, str) else {"prior": prior}))
    asked = torch.arange(300) % 3
    assert (vae.generate(300, asked).argmax(1) % 3 == asked).float().mean() > 0.85
    assert vae.evaluate((X, Y), 10).elbo > vae.evaluate((X, Y.roll(1)), 10).elbo + 1


@pytest.mark.parametrize("latent", [1, 2])
@pytest.mark.parametrize("prior", CONDITIONAL)
def test_conditioned_priors_pass_the_check(prior, latent):
    testing.check_prior((prior, SMALL.get(prior, {})), latent, context=2, **IDENTIFIABLE)


@pytest.mark.parametrize("prior", CONDITIONAL)
def test_conditioned_priors_are_replayed(prior, monkeypatch):
    context = 1e4 + 100 * torch.randn(48, 2)
    captured_and_plain(shake(tiny(prior, context=2, conditioned="prior"), 0.05), (rows(48), context), monkeypatch)


def test_log_prob_given_y_agrees_with_quadrature():
    vae = tiny("maf", latent=1, classes=3, conditioned=("prior", "encoder", "decoder"))
    fit(vae, (X, Y), epochs=10, lr=0.01)
    z, y = torch.linspace(-12, 12, 2401)[:, None, None], torch.eye(3)
    with torch.no_grad():
        exact = (vae.prior(y).log_prob(z) + vae.decoder(z, y).log_prob(X[:3])).exp().sum(0).mul(0.01).log()
    assert_close(vae.log_prob((X[:3], Y[:3]), 20_000), exact, atol=0.05, rtol=0)


def test_another_conditioned_prior_is_trained_alone_plotted_and_exported(tmp_path):
    vae = tiny(classes=3, net="mlp", **IDENTIFIABLE)
    fit(vae, (X, Y), epochs=40, lr=0.02)
    other = vae.with_prior("maf")
    before = other.evaluate((X, Y)).elbo
    fit(other, (X, Y), only="prior", epochs=40, lr=0.02)
    assert other.evaluate((X, Y)).elbo > max(before + 0.5, vae.evaluate((X, Y)).elbo - 0.2)
    assert plot.latent(other, (X, Y)).encode() and plot.manifold(other, 3, y=1).encode()
    assert all(export.onnx(other, tmp_path / part, part).exists() for part in ("generator", "decoder", "encoder"))
    assert '"classes":[]' in export.explorer(other, tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize("prior", PRIORS)
def test_by_default_every_prior_obeys_the_label(prior):
    vae, other = tiny(prior, classes=3, net="mlp"), (Y + 1) % 3
    fit(vae, (X, Y), epochs=60, lr=0.02, beta=0.5)
    assert (vae.generate(240, Y).argmax(1) % 3 == Y).float().mean() > 0.9
    assert (vae.reconstruct((X, Y), y=other).argmax(1) % 3 == other).float().mean() > 0.9
    assert_close(vae.reconstruct((X, Y), y=Y), vae.reconstruct((X, Y)), atol=0.01, rtol=0)


@pytest.mark.parametrize("setting", [{"classes": 3}, {"context": 3}], ids=str)
@pytest.mark.parametrize("prior", ["normal", "maf", "mixture"])
def test_latents_that_move_to_another_y_are_like_its_priors_draws(prior, setting):
    tracer = Tracer(shake(tiny(prior, conditioned="prior", **setting), 0.15))
    y, new_y = (torch.full((20_000,), k) if "classes" in setting else torch.eye(3)[[k] * 20_000] for k in (0, 2))
    with running(tracer.model):
        z, expected = tracer.prior_draws(len(y), y), tracer.prior_draws(len(y), new_y)
        moved = Relabelling(tracer)(z, y, new_y)
        assert_close(Relabelling(tracer)(moved, new_y, y), z, atol=1e-3, rtol=1e-3)
    assert (z.mean(0) - expected.mean(0)).norm() > 0.2
    assert_close(moved.mean(0), expected.mean(0), atol=0.08, rtol=0)
    if prior != "mixture" or "classes" in setting:
        assert_close(moved.T.cov(), expected.T.cov(), atol=0.1, rtol=0.1)


def test_which_parts_see_y_by_default():
    for prior, decoder, sees in [
        ("maf", "bernoulli", 3),
        ("normal", "bernoulli", 2),
        (Student, "bernoulli", 2),
        ("mixture", "counts", 2),
    ]:
        assert len(tiny(prior, decoder=decoder, classes=2).config.conditioned) == sees


def test_a_rare_class_has_pseudo_inputs_of_its_own():
    y = torch.cat([torch.zeros(237), torch.tensor([1, 1, 2])])
    prior = tiny("vamp", classes=3).initialize((X, y)).prior
    assert sorted(prior.anchors.argmax(1).tolist()) == [0, 0, 1, 1, 2]


NAMES = ["stim", "ctrl", "Ω wash"]
LABELS = [NAMES[k] for k in Y]
HOLDERS = {
    "list": lambda: (X, LABELS),
    "array": lambda: (X, np.array(LABELS)[:, None]),
    "series": lambda: (X, pd.Series(LABELS, range(240, 0, -1))),
    "category": lambda: (X, pd.Series(pd.Categorical(LABELS, ["unused", *sorted(NAMES)]))),
    "frame": lambda: (X, pd.DataFrame({"batch": LABELS})),
    "polars": lambda: (X, pl.Series(LABELS, dtype=pl.Categorical)),
    "pyarrow": lambda: (X, pa.chunked_array([pa.array(LABELS).dictionary_encode()])),
    "loader": lambda: DataLoader(list(zip(X, LABELS, strict=True)), 64),
    "positions": lambda: (X, Y),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_names_work_in_any_container(holder):
    named, counted = (repeatably(tiny, classes=classes) for classes in (NAMES, 3))
    repeatably(fit, named, HOLDERS[holder](), val=0.2)
    repeatably(fit, counted, (X, Y), val=0.2)
    assert torch.equal(named.embed(HOLDERS[holder]()), counted.embed((X, Y)))
    assert torch.equal(repeatably(named.sample, 2, ["Ω wash", "stim"]), repeatably(counted.sample, 2, [2, 0]))


@pytest.mark.parametrize("names", [NAMES, [2, 0, 1], np.array([10, 20, 30]), ["2", "1", "0"]], ids=str)
def test_names_are_saved_and_numbers_are_names_too(names, tmp_path):
    vae, labels = tiny(classes=names, shape=(1, 2, 3), net="mlp"), np.array(names)[Y]
    fit(vae, (X, labels), val=0.1, epochs=40, lr=0.02, run_dir=tmp_path)
    vae = VAE.load(tmp_path / "model.safetensors")
    assert vae.schema.class_names == tuple(names) and vae.classes == 3
    assert [int(vae.generate(50, name).mean(0).argmax()) % 3 for name in names] == [0, 1, 2]
    assert vae.trainer((X, labels)).step(X, labels) > 0
    page = export.explorer(vae, tmp_path / "page.html").read_text("utf-8")
    assert f'"classes":[{{"name":"{names[0]}"' in page


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tiny(classes=NAMES).generate(1, "Stim"), "'Stim', but the model's classes are"),
        (lambda: tiny(classes=[10, 20]).generate(1, 1), "holds 1, but"),
        (lambda: tiny(classes=NAMES).loss(X[:2], pd.Series(["stim", None])), "unknown label"),
        (lambda: tiny(classes=3).embed((X, LABELS)), r"classes=\[\.\.\.\]"),
        (lambda: tiny(classes=LABELS), "more than once"),
        (lambda: tiny(classes=["a", float("nan")]), "list of names"),
        (lambda: tiny(classes="ab"), "classes must be"),
        (lambda: tiny(**IDENTIFIABLE), "pass classes or context"),
        (lambda: tiny(classes=2, conditioned=("prior", "net")), "conditioned must name"),
        (lambda: tiny(classes=2, conditioned=()), "conditioned must name"),
        (lambda: tiny(Student, classes=2, **IDENTIFIABLE), "'Student' cannot be conditioned"),
        (lambda: tiny(Student(2), classes=2, **IDENTIFIABLE), "prior does not fit.*context of 2"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
