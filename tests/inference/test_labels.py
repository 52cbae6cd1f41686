"""Labels that are partly known."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SMALL, fit, repeatably, rows, same_weights, shake, stop_at, tiny
from sample_data import TwoLevelVAE
from torch.testing import assert_close
from torch.utils.data import DataLoader

from pyro_vae import VAE, plot
from pyro_vae.training.spreading import spread

EVERY = ("prior", "encoder", "decoder")


def blobs(n=600, seed=0):
    """Three clusters, of which one has half of the rows."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.tensor([0, 0, 1, 2]).repeat(n // 4)
    return 6 * torch.eye(6)[y] + torch.randn(len(y), 6, generator=generator), y


def hidden(y, known=12):
    return torch.cat([y[:known], torch.full((len(y) - known,), -1)])


@pytest.mark.parametrize("conditioned", [("prior",), EVERY, ("encoder", "decoder")], ids=str)
def test_an_unknown_label_is_summed_over(conditioned):
    vae = tiny("mixture", classes=3, latent=1, conditioned=conditioned)
    fit(vae, (rows(), torch.tensor([0, 0, 1, 2]).repeat(10)))
    x, z, shares = rows(5), torch.linspace(-14, 14, 3001)[:, None], torch.tensor([0.5, 0.25, 0.25])
    shake(vae.decoder, 0.2), shake(vae.prior, 0.1)
    vae.encoder.net.layers[-1].bias.data[1] += 2.5  # wide, so that importance sampling converges
    with torch.no_grad():
        joint = [
            vae.eval().run_prior(y).log_prob(z)[:, None] + vae.run_decoder(z[:, None], y).log_prob(x)
            for y in torch.eye(3)
        ]
    given_label = torch.stack(joint, -1).logsumexp(0) + math.log(28 / 3000)
    exact = (given_label + shares.log()).logsumexp(1)
    assert_close(vae.log_prob(x, 20_000), exact, atol=0.05, rtol=0)
    mixed = vae.log_prob((x, [2, None, -1, math.nan, 0]), 20_000)
    assert_close(mixed, torch.cat([given_label[:1, 2], exact[1:4], given_label[4:, 0]]), atol=0.05, rtol=0)
    report = vae.evaluate(x, 20_000)
    assert report.elbo < report.log_likelihood == pytest.approx(float(exact.mean()), abs=0.03)
    assert sum(report.kl_by_site.values()) == pytest.approx(report.kl)


@pytest.mark.parametrize(
    "arguments",
    [
        {"prior": "normal"},
        {"prior": ("maf", SMALL["maf"])},
        {"prior": ("vamp", {"components": 12})},
        {"prior": "mixture", "conditioned": EVERY},
        {"decoder": "table", "prior": "mixture"},
    ],
    ids=str,
)
def test_a_few_labels_teach_the_classes(arguments):
    (x, y), (new, truth) = blobs(), blobs(400, seed=1)
    vae = VAE(**{"decoder": "gaussian"} | arguments, shape=6, latent=3, classes=3)
    fit(vae, (x, hidden(y)), epochs=45, lr=0.01)
    assert (vae.predict(new) == truth).float().mean() > 0.97
    assert (vae.sample(300, y=2)[:, :3].argmax(1) == 2).float().mean() > 0.9
    assert (vae.sample(2000)[:, :3].argmax(1) == 0).float().mean() == pytest.approx(0.5, abs=0.07)
    assert_close(vae.predict(new[:7], probabilities=True), vae.predict((new, truth), True)[:7], atol=1e-4, rtol=0)
    assert_close(vae.reconstruct(new), vae.reconstruct((new, vae.predict(new))))


def test_probabilities_agree_with_the_models_own_draws():
    x, y = blobs()
    vae = VAE("mixture", decoder="gaussian", shape=6, latent=3, classes=3)
    fit(vae, (x / 6 + torch.randn_like(x) / 2, hidden(y, 200)), epochs=60)
    labels = torch.multinomial(vae.schema.shares(), 5000, replacement=True)
    confidence, guess = vae.predict(vae.sample(5000, y=labels), probabilities=True).max(1)
    assert 0.5 < confidence.mean() < 0.95
    assert (guess == labels).float().mean() == pytest.approx(float(confidence.mean()), abs=0.04)


def test_spreading_follows_clusters_that_no_line_parts():
    angle, ring = 2 * math.pi * torch.rand(2000), torch.arange(2000) % 2
    z = (1 + ring[:, None]) * torch.stack([angle.cos(), angle.sin()], 1) + 0.07 * torch.randn(2000, 2)
    assert (spread(z, hidden(ring, 40), torch.tensor([0.5, 0.5])).argmax(1) == ring).float().mean() > 0.98


def test_every_way_to_write_an_unknown_label_trains_alike():
    x, y = blobs(80)
    told, names = hidden(y), ["a", "b", "c"]
    texts = [names[k] if k >= 0 else None for k in told.tolist()]

    def trained(data, classes=3):
        vae = repeatably(tiny, "maf", decoder="gaussian", classes=classes)
        repeatably(fit, vae, data, epochs=3, batch_size=16)
        return vae

    plain = trained((x, told))
    holed = np.where(told < 0, np.nan, told)
    for labels in (holed, pd.Series(holed).astype("Int64"), [k if k >= 0 else None for k in told.tolist()]):
        assert same_weights(trained((x, labels)), plain)
    assert same_weights(trained(DataLoader(list(zip(x, told, strict=True)), 16, shuffle=True)), plain)
    for labels in (texts, pd.Series(texts, dtype="category"), pd.Series(texts, dtype="string"), told):
        assert same_weights(named := trained((x, labels), names), plain)
    assert named.predict(x).tolist() == [names[k] for k in plain.predict(x)]


def test_minus_one_is_never_silently_taken_for_unknown():
    x, signs = rows(), torch.arange(40) % 2 * 2 - 1
    for data in ((x, signs), DataLoader(list(zip(x, signs, strict=True)), 8)):
        with pytest.raises(ValueError, match=r"classes=\[-1, 1\]"):
            fit(tiny(classes=2), data)
    with pytest.raises(ValueError, match="-1 may be meant as a class"):
        fit(tiny(classes=3), (x, torch.arange(40) % 3 - 1))
    vae = tiny(classes=[-1, 1])
    fit(vae, (x, signs))
    assert set(vae.predict(x)) <= {-1, 1} and vae.schema.label_shares == (0.5, 0.5)
    with pytest.raises(ValueError, match="unknown label"):
        tiny(classes=3).loss(x, signs)


@pytest.mark.parametrize("epoch", [1, 4])
def test_a_run_resumes_before_and_after_the_labels_are_spread(epoch, tmp_path):
    x, y = blobs(80)
    data, options = (x, hidden(y, 24)), {"epochs": 6, "val": 0.1}
    whole, stopped, resumed = (repeatably(tiny, "maf", decoder="gaussian", classes=3) for _ in range(3))
    repeatably(fit, whole, data, **options)
    with pytest.raises(KeyboardInterrupt):
        repeatably(fit, stopped, data, run_dir=tmp_path, callbacks=stop_at(epoch), **options)
    fit(resumed, data, run_dir=tmp_path, resume=True, **options)
    assert same_weights(resumed, whole) and whole.config.conditioned == ("prior",)
    assert VAE.load(tmp_path / "model.safetensors").predict(x, True).equal(whole.predict(x, True))


@pytest.mark.parametrize("kind", [VAE, TwoLevelVAE])
def test_every_verb_takes_rows_without_a_label(kind):
    x, y = rows(60), torch.arange(60) % 3
    vae = kind(shape=6, latent=2, classes=3, missing=True)
    fit(vae, (x, hidden(y)), epochs=3)
    holed = x.masked_fill(torch.rand_like(x) < 0.2, math.nan)
    for found in (
        vae.embed(x),
        vae.anomaly(x),
        vae.impute(holed),
        vae.reconstruct(x, y=1),
        vae.interpolate(x[0], x[1]),
    ):
        assert found.isfinite().all()
    assert plot.latent(vae, x).encode() and plot.marginals(vae, x).encode() and plot.traversal(vae, x[0]).encode()
    assert math.isfinite(fit(vae.with_prior("nsf"), (x, hidden(y)), only="prior").train_loss[-1])
    assert math.isfinite(fit(vae, x).train_loss[-1])  # once it knows the classes, it needs no label at all
    with pytest.raises(ValueError, match="need y"):
        vae.sample(3, given={0: 1})


@pytest.mark.parametrize("classes", [2, 3, ["a", "b"]], ids=["new number", "unseen number", "new name"])
def test_extend_adds_a_class_and_changes_no_old_one(classes, tmp_path):
    x, y = blobs()
    labels = y if isinstance(classes, int) else np.array(list("abc"))[y]
    old, new = ((x[rows], labels[rows]) for rows in (y < 2, y == 2))
    vae = VAE("maf", decoder="gaussian", shape=6, latent=3, classes=classes)
    fit(vae, old, epochs=40)
    with pytest.raises(ValueError, match=r"extend|from 0 to 1"):
        vae.embed(new)
    wider = VAE.load(vae.extend(new, progress=False).save(tmp_path / "model"))
    assert wider.embed(old).equal(vae.embed(old)) and wider.reconstruct(old).equal(vae.reconstruct(old))
    assert repeatably(wider.sample, 9, labels[0]).equal(repeatably(vae.sample, 9, labels[0]))
    assert wider.sample(300, new[1][0])[:, 2].mean() == pytest.approx(6, abs=1)
    assert (wider.predict(x) == labels).sum() > 0.97 * len(x)
