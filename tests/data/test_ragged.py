"""What holds for any rows of unequal length, tried on series and on tokens."""

import copy

import numpy as np
import pyro
import pytest
import torch
from helpers import PRIORS, SMALL, fit, repeatably, same_weights, shake, stop_at
from sample_data import STEPS
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset

from pyro_vae import VAE, plot, testing
from pyro_vae.data.survey import survey
from pyro_vae.inference import verbs
from pyro_vae.inference.tracer import Tracer

pytestmark = pytest.mark.parametrize("kind", STEPS)


def build(kind, **arguments):
    data, small = STEPS[kind]
    return VAE.from_data(data, **small | arguments), data


@pytest.mark.parametrize("more", [{}, {"prior": "maf", "encoder": "iaf"}, {"encoder": "full"}], ids=str)
def test_the_domain_conforms(kind, more):
    data, small = STEPS[kind]
    testing.check_domain(data, **small | more)


@pytest.mark.parametrize("prior", PRIORS)
def test_every_vector_prior_serves_from_the_start_or_later(kind, prior):
    spec = (prior, SMALL.get(prior, {}))
    vae, data = build(kind, prior=spec, latent=2)
    assert np.isfinite(fit(vae, data, epochs=1).train_loss[-1]) and vae.embed(data).shape == (40, 2)
    other = build(kind)[0].with_prior(spec)
    before = copy.deepcopy(other.decoder)
    assert prior == "normal" or np.isfinite(fit(other, data, epochs=1, only="prior").train_loss[-1])
    assert same_weights(before, other.decoder)
    for model in (vae, other):
        assert len(model.sample(2)) == 2 and np.isfinite(model.evaluate(data[:4], 2).elbo)


@pytest.mark.parametrize("more", [{}, {"prior": "mixture"}], ids=str)
def test_padding_changes_no_score(kind, more):
    vae, data = build(kind, **more)
    shake(vae, 0.05).double()
    shortest, longest = min(data, key=len), max(data, key=len)
    noise = torch.randn(3, Tracer(vae).structure.size).double()
    for verb in (
        vae.embed,
        vae.anomaly,
        lambda rows: verbs.log_prob(vae, rows, 3, noise),
        lambda r: vae.embed(r, True),
    ):
        assert_close(verb([shortest]), verb([shortest, longest])[:1])
    alone, beside = (vae.schema.to_tensor(vae.reconstruct(rows)[:1]) for rows in ([shortest], [shortest, longest]))
    assert_close(alone, beside)


def test_stock_svi_finds_the_same_elbo(kind):
    vae, data = build(kind)
    fit(vae, data)
    x = vae.eval().schema.to_tensor(data)
    stock = pyro.infer.Trace_ELBO(num_particles=60, vectorize_particles=True, max_plate_nesting=1)
    assert -stock.loss(vae.model, vae.guide, x) / len(data) == pytest.approx(vae.evaluate(data, 60).elbo, rel=0.01)


def test_one_long_row_pads_no_others(kind):
    vae, data = build(kind)
    long = data[0] * 2000 if kind == "tokens" else np.tile(data[0], (500, 1))
    data = [*data * 20, long, *data * 20]
    rows, real = Tracer(vae).open(data), sum(map(len, data))
    for batches in (rows.read(10**6), rows.epoch(64, 0, slice(None))):
        shapes = [batch.x.shape for batch in batches]
        assert sum(shape[0] for shape in shapes) == len(data)
        assert sum(shape[0] * shape[1] for shape in shapes) < 3 * real
    assert len(vae.anomaly(data, cells=True)[800]) == len(long)
    with pytest.raises(ValueError, match=r"row 1 has the length .*the limit is 65,536"):
        vae.embed([data[0], "k" * 70_000 if kind == "tokens" else np.zeros((70_000, 3))])


def test_the_split_depends_on_no_row_s_neighbours(kind):
    vae, data = build(kind)
    keys = [survey(Tracer(vae).open(rows)).keys for rows in (data, data[:1])]
    assert keys[0][0] == keys[1][0]


def test_a_run_resumes_to_the_same_weights(kind, tmp_path):
    vae, data = build(kind)
    twin = copy.deepcopy(vae)
    repeatably(fit, vae, data, epochs=3, val=0.2)
    with pytest.raises(KeyboardInterrupt):
        repeatably(fit, copy.deepcopy(twin), data, epochs=3, val=0.2, run_dir=tmp_path, callbacks=[stop_at(1)])
    fit(twin, data, epochs=3, val=0.2, run_dir=tmp_path, resume=True)
    assert same_weights(vae, twin) and (tmp_path / "marginals.png").exists()


def test_labels_known_and_unknown(kind):
    data, small = STEPS[kind]
    y = np.arange(60) % 2
    if kind == "tokens":
        data = [("ab", "ck")[label] * (2 + k % 3) for k, label in enumerate(y)]
    else:
        data = [np.random.default_rng(k).normal(4 * label, 1, (8 + k % 5, 1)) for k, label in enumerate(y)]
    vae = VAE.from_data(data, classes=["one", "two"], **small)
    told = [("one", "two")[label] if k < 20 else None for k, label in enumerate(y)]
    fit(vae, (data, told), epochs=40, lr=0.02, warmup=0)
    assert ((vae.predict(data) == "two") == y).mean() > 0.9
    for rows in (vae.sample(30, "two"), vae.reconstruct(data[:30], y="two")):
        is_second = [row.count("c") > row.count("a") if kind == "tokens" else row.mean() > 2 for row in rows]
        assert np.mean(is_second) > 0.7


def test_a_new_class_changes_nothing_old(kind):
    vae, data = build(kind, classes=["a", "b"])
    fit(vae, old := (data, ["a", "b"] * 20))
    wider = vae.extend((data[:9], ["c"] * 9), epochs=2, progress=False)
    assert torch.equal(wider.embed(old), vae.embed(old)) and len(wider.sample(2, "c")) == 2


def test_datasets_loaders_plots_and_where(kind):
    class Listed(Dataset):
        __len__, __getitem__ = lambda _: len(data), lambda _, k: data[k]

    vae, data = build(kind)
    fit(vae, Listed(), epochs=15)
    assert VAE.from_data(Listed(), domain=kind).schema.layout == vae.schema.layout
    assert_close(vae.embed(DataLoader(Listed(), 4)), vae.embed(data))
    with pytest.raises(ValueError, match="pass rows in a list"):
        vae.embed((data[0], data[1]))
    assert len(vae.reconstruct(Listed())) == 40 and len(vae.sample(0)) == 0
    is_wanted = (lambda row: "k" in row) if kind == "tokens" else (lambda row: bool(row[0, 0] > 5000))
    assert all(map(is_wanted, vae.sample(9, where=lambda rows: [is_wanted(row) for row in rows])))
    pictures = plot.examples(vae, vae.sample(3)), plot.interpolation(vae, data[0], data[1], 3)
    assert [len(picture.figure.axes) for picture in pictures] == [3, 3]
    if kind == "series":
        assert plot.traversal(vae, data[0], 2).encode()
