"""Containers, shapes, columns, units, labels and missing cells."""

import copy
import datetime
import decimal
import math
import multiprocessing
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import torchvision
from helpers import fit, repeatably, rows, same_weights, tiny
from scipy import sparse
from torch.testing import assert_close
from torch.utils import data as td

from pyro_vae import VAE
from pyro_vae.inference.tracer import Tracer

X = rows(50)


class Listed(td.Dataset):
    def __init__(self, x):
        self.x, self.reads = x, 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads += 1
        return self.x[index], "a label that nobody needs"


class Streamed(td.IterableDataset):
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        return iter(self.x)


def mapped(path):
    np.save(path / "x.npy", X.numpy())
    return np.load(path / "x.npy", mmap_mode="r")


CONTAINERS = {
    "float64": lambda _: X.double(),
    "bool": lambda _: X.bool(),
    "bfloat16": lambda _: X.bfloat16().requires_grad_(),
    "int64": lambda _: X.numpy().astype(int),
    "big-endian": lambda _: X.numpy().astype(">u2"),
    "strided": lambda _: np.asfortranarray(X.numpy()[::-1])[::-1],
    "mapped": mapped,
    "lists": lambda _: X.tolist(),
    "list of rows": lambda _: list(X),
    "frame": lambda _: pd.DataFrame(X.numpy(), index=range(50, 0, -1)),
    "mixed frame": lambda _: pd.DataFrame(X.numpy()).astype(
        {0: "Int64", 1: "boolean", 2: "category", 3: object, 4: "Float32", 5: "Sparse[int]"}
    ),
    "polars": lambda _: pl.DataFrame(X.numpy()).cast({"column_0": pl.Boolean, "column_1": pl.Decimal(4, 1)}),
    "pyarrow": lambda _: pa.table(dict(zip("abcdef", X.numpy().T, strict=True))),
    "unshuffled loader": lambda _: td.DataLoader(Listed(X), 16),
    "csc": lambda _: sparse.csc_matrix(X.numpy()),
    "coo": lambda _: sparse.coo_array(X.numpy()),
    "torch sparse": lambda _: X.to_sparse(),
    "pair": lambda _: (X, ["text"] * 50),
    "tensor dataset": lambda _: td.TensorDataset(X),
    "subsets": lambda _: td.Subset(
        td.Subset(td.TensorDataset(torch.cat([1 - X, X]).flip(0)), range(50)), range(49, -1, -1)
    ),
    "dataset": lambda _: Listed(X.numpy()),
    "concatenation": lambda _: Listed(X[:20]) + Listed(X[20:]),
    "shuffling loader": lambda _: td.DataLoader(Listed(X), 16, shuffle=True),
    "stream": lambda _: Streamed(X.numpy()),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_result(name, tmp_path):
    data, vae = CONTAINERS[name](tmp_path), tiny()
    twin = copy.deepcopy(vae)
    histories = [repeatably(fit, model, d, val=0.2, batch_size=16) for model, d in ((vae, X), (twin, data))]
    assert same_weights(vae, twin) and histories[0].val_loss == histories[1].val_loss
    assert torch.equal(vae.embed(data), vae.embed(X))
    assert torch.equal(repeatably(vae.log_prob, data, 3), repeatably(vae.log_prob, X, 3))
    assert torch.equal(X, rows(50))


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({"shuffle": True, "drop_last": True, "batch_size": 16}, range(50)),
        ({"shuffle": True, "batch_size": None}, range(50)),
        ({"sampler": td.WeightedRandomSampler(torch.ones(50), 10)}, range(50)),
        ({"sampler": td.SubsetRandomSampler([7, 2, 30])}, [7, 2, 30]),
        ({"sampler": [5, 3, 1]}, [5, 3, 1]),
        ({"batch_sampler": [[4, 0], [9]]}, [4, 0, 9]),
        ({"batch_sampler": td.BatchSampler(td.RandomSampler(X), 7, True)}, range(50)),
        ({"batch_size": 8, "num_workers": 1}, range(50)),
    ],
)
def test_loaders_give_rows_in_order(options, order):
    vae = tiny()
    assert_close(vae.embed(td.DataLoader(td.TensorDataset(X), **options)), vae.embed(X[list(order)]))


def test_training_honours_a_loader():
    seen = []

    def collate(items):
        seen.append(items)
        return X[items]

    loader = td.DataLoader(range(50), 2, sampler=[9, 8, 7, 6, 5], collate_fn=collate, drop_last=True)
    fit(tiny(), loader, callbacks=lambda *_: seen.append("end"))
    assert seen[-6:] == [[9, 8], [7, 6], "end"] * 2
    with pytest.raises(ValueError, match="batch_size is 3"):
        fit(tiny(), loader, batch_size=3)


def test_rows_set_aside_from_a_loader_are_not_trained_on():
    seen = {True: set(), False: set()}

    def collate(items):
        seen[vae.training].update(items)
        return X[items]

    vae = tiny().eval()
    fit(vae, td.DataLoader(range(50), 8, collate_fn=collate), val=0.2)
    assert len(seen[True]) == 40


def test_datasets_are_read_each_epoch():
    data, reads = Listed(X), []
    fit(tiny(), data, epochs=3, callbacks=lambda *_: reads.append(data.reads))
    assert np.diff(reads).tolist() == [50, 50]


def test_streams_longer_than_a_block(monkeypatch):
    monkeypatch.setattr("pyro_vae.data.rows.BLOCK", 6 * 12)
    vae = tiny()
    for stream in (Streamed(X), td.DataLoader(Streamed(X), 7)):
        opened = Tracer(vae).open(stream).check()
        epoch = torch.cat([batch.x for batch in opened.epoch(5, 0, slice(None))])
        assert epoch.sum(0).equal(X.sum(0)) and not epoch.equal(X)
        assert_close(vae.embed(stream), vae.embed(X))


def test_an_image_folder(tmp_path):
    images = (255 * rows(6, (3, 5, 4), "continuous_bernoulli")).byte()
    (tmp_path / "cats").mkdir()
    for k, image in enumerate(images):
        torchvision.transforms.functional.to_pil_image(image).save(tmp_path / "cats" / f"{k}.png")
    vae = tiny(decoder="continuous_bernoulli", shape=(3, 5, 4))
    folder = torchvision.datasets.ImageFolder(tmp_path, torchvision.transforms.ToTensor())
    assert_close(vae.embed(folder), vae.embed(images / 255))
    with pytest.raises(ValueError, match=r"from_data.*ToTensor"):
        vae.embed(torchvision.datasets.ImageFolder(tmp_path))


def test_row_shapes():
    vae, x = tiny(shape=(1, 4, 5)), rows(3, (1, 4, 5))
    for same in (x.flatten(1), x[:, 0], x.permute(0, 2, 3, 1)):
        assert torch.equal(vae.embed(same), vae.embed(x))
    for one in (x[0], x[0, 0], x[0].flatten(), (x[0], 3)):
        assert_close(vae.embed(one), vae.embed(x[:1]))
    with pytest.raises(ValueError, match=r"shape \(5, 4\)"):
        vae.embed(x[:, 0].mT)
    with pytest.raises(ValueError, match="channels-last"):
        tiny(shape=(3, 4, 4)).embed(rows(2, (4, 4, 3)))


def spoiled(value):
    x = X.clone()
    x[41, 2] = value
    return x


@pytest.mark.parametrize(
    ("decoder", "data", "message"),
    [
        ("bernoulli", spoiled(0.5), "row 41 holds 0.5.*continuous_bernoulli"),
        ("bernoulli", 255 * X, "divide 0-255"),
        ("bernoulli", 40 * X - 3.5, "and 1: use decoder='gaussian'"),
        ("continuous_bernoulli", pd.DataFrame(200 * X.numpy()), "to 1: use decoder='gaussian'"),
        ("bernoulli", [pd.DataFrame(X[:40]), pd.DataFrame(X[40:])], "pandas.concat"),
        ("bernoulli", [X[:25], X[25:]], "torch.cat"),
        ("bernoulli", (X[:25], X[25:]), "torch.cat"),
        ("bernoulli", (X[0], X[1]), "torch.stack"),
        ("bernoulli", X.split(20), "torch.cat"),
        ("bernoulli", (X, range(49)), "one label for each row"),
        ("gaussian", pl.DataFrame({"a": [1.0], "when": [datetime.date(2020, 1, 1)]}), "'when' holds date such"),
        ("gaussian", pl.DataFrame({"a": [1.0], "wait": [datetime.timedelta(1)]}), "'wait' holds timedelta such"),
        ("gaussian", pa.table({"a": [1.0, 2], "town": [None, "1.5"]}), "'town' holds text"),
        ("bernoulli", Listed(spoiled(math.nan)), "row 41 holds NaN.*missing=True"),
        ("gaussian", np.ma.masked_equal(spoiled(-99).numpy(), -99), "row 41 holds NaN"),
        ("gaussian", spoiled(math.inf), "infinite"),
        ("continuous_bernoulli", Streamed(spoiled(2)), "row 41.*from 0 to 1"),
        ("poisson", spoiled(-1), "integers from 0"),
        ("negative_binomial", spoiled(1.5), "integers from 0"),
        ("categorical", spoiled(20), "from 0 to 19.*levels"),
        ("bernoulli", X[:0], "no rows"),
        ("bernoulli", Streamed([]), "no rows"),
        ("bernoulli", Streamed(iter(X)), "start afresh"),
        ("bernoulli", X[:, :5], r"shape=\(5,\)"),
        ("bernoulli", "data.csv", "pandas"),
        ("gaussian", X.cfloat(), "real numbers"),
        ("gaussian", Listed([torch.ones(6), torch.ones(5)]), "differ in shape"),
        ("gaussian", pd.DataFrame({"a": [1.0], "town": ["1.5"]}), "'town' holds text"),
        ("gaussian", pd.DataFrame({"when": pd.to_datetime(["2020-01-01"])}), "'when' holds Timestamp"),
    ],
)
def test_bad_data_is_refused_before_anything_changes(decoder, data, message, tmp_path):
    vae = tiny(decoder=decoder)
    before = copy.deepcopy(vae)
    with pytest.raises((ValueError, TypeError), match=message):
        fit(vae, data)
    assert same_weights(vae, before)


def test_mistaken_calls_are_named():
    frame, labels = pd.DataFrame(X.numpy()), np.arange(50) % 2
    for call, message in [
        (lambda: fit(tiny(), X, val=labels), r"fit\(\(x, y\)\)"),
        (lambda: fit(tiny(classes=2), X, val=labels), r"fit\(\(x, y\)\)"),
        (lambda: fit(tiny(), frame[:6], val=pd.Series(labels[:6])), r"fit\(\(x, y\)\)"),
        (lambda: fit(tiny(decoder="gaussian", shape=1), X[:, 0] + 0.5, val=list(labels)), r"fit\(\(x, y\)\)"),
        (lambda: fit(tiny(shape=frame.shape), frame), r"shape=\(6,\)"),
        (lambda: tiny(shape=frame.shape).embed(frame[:9]), r"shape=\(6,\)"),
        (lambda: tiny(shape=(1, 4, 5)).embed(tuple(rows(2, (1, 4, 5)))), "torch.stack"),
        (lambda: tiny(classes=2).decoder(torch.zeros(2, 2), 1), r"torch.eye\(2\)"),
        (lambda: tiny(classes=2).decoder(torch.zeros(2, 2), torch.tensor([0, 1])), r"torch.eye\(2\)"),
        (lambda: tiny(classes=2).encoder(X, torch.ones(50, 1)), r"torch.eye\(2\)"),
        (lambda: tiny().decoder(torch.zeros(2), torch.ones(1)), "not conditional"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize(
    "names", [range(6), [(k, "a") for k in range(6)], pd.date_range("2020", periods=6), np.linspace(0, 1, 6)], ids=repr
)
def test_column_names_come_back_as_they_were(names, tmp_path):
    holed = pd.DataFrame(spoiled(math.nan).numpy(), columns=names)
    vae = tiny(missing=True)
    fit(vae, holed)
    vae = VAE.load(vae.save(tmp_path / "model"))
    assert not holed.fillna(pd.DataFrame(vae.impute(holed).numpy(), holed.index, vae.columns)).isna().any(axis=None)


@pytest.mark.parametrize("make", [pl.DataFrame, pa.table])
def test_other_frames_are_matched_by_name(make):
    columns = {name: [*values[:-1], None] for name, values in zip("abcdef", X.bool().T.tolist(), strict=True)}
    vae = tiny(missing=True)
    fit(vae, make(columns))
    assert vae.columns == list("abcdef") and "columns=['a'" in repr(vae.schema)
    assert torch.equal(
        vae.embed(make(dict(reversed(columns.items())))), vae.embed(torch.cat([X[:-1], X[:1] * math.nan]))
    )


def test_a_label_that_training_never_saw_is_not_drawn(tmp_path):
    vae, x = tiny(classes=4, shape=(1, 2, 3)), X.reshape(50, 1, 2, 3)
    fit(vae, (x, 1 + torch.arange(50) % 2), run_dir=tmp_path)
    vae = VAE.load(tmp_path / "model.safetensors")
    for verb in (vae.sample, vae.generate):
        with pytest.raises(ValueError, match="no training row had the label 3"):
            verb(2, y=[1, 3])
    fit(vae, (x, torch.full((50,), 3)))
    assert vae.schema.unseen_labels == (0,) and len(vae.sample(3, y=[1, 2, 3])) == 3


def test_a_column_without_values_is_not_invented(tmp_path):
    frame = pd.DataFrame(spoiled(math.nan).numpy(), columns=list("abcdef")).assign(b=math.nan)
    fit(tiny(decoder="gaussian", missing=True), frame, run_dir=tmp_path)
    vae = VAE.load(tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="column 'b' had no value"):
        filled = vae.impute(frame)
    for result in (filled, vae.sample(9), vae.reconstruct(frame)):
        assert (result.isnan() == (torch.arange(6) == 1)).all()
    assert vae.impute(frame.assign(b=4.0))[:, 1].unique().tolist() == [4]


def test_a_sorted_stream_that_cannot_be_shuffled_gets_a_word(monkeypatch):
    monkeypatch.setattr("pyro_vae.data.rows.BLOCK", 6 * 300)
    x = rows(2000)
    with warnings.catch_warnings(action="error"):
        fit(tiny(), Streamed(x), epochs=1)
    with pytest.warns(UserWarning, match="seems sorted"):
        fit(tiny(), Streamed(x[x.sum(1).argsort()]), epochs=1)


def test_persistent_workers_start_once(tmp_path):
    def note(worker):
        with (tmp_path / "starts").open("a") as file:
            file.write(".")

    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("a local function needs fork")
    options = {"num_workers": 1, "worker_init_fn": note, "multiprocessing_context": "fork"}
    loader = td.DataLoader(Listed(X), 16, shuffle=True, persistent_workers=True, prefetch_factor=3, **options)
    fit(tiny(), loader, val=0.2, epochs=3)
    assert (tmp_path / "starts").read_text() == "." and Tracer(tiny()).open(loader).loader.prefetch_factor == 3


def test_means_can_be_embedded_but_not_scored():
    vae = tiny()
    assert vae.embed(vae.generate(3)).shape == (3, 2)
    for verb, data in ((vae.log_prob, vae.generate(3)), (vae.embed, 255 * X)):
        with pytest.raises(ValueError, match="decoder takes only"):
            verb(data)


def test_columns_are_matched_by_name(tmp_path):
    frame = pd.DataFrame(rows(decoder="gaussian").numpy(), columns=list("abcdef"))
    context = pd.DataFrame({"age": range(40), "dose": [decimal.Decimal("0.5")] * 40})
    turned = (frame.iloc[:, ::-1], context.iloc[:, ::-1])
    vae = tiny(decoder="gaussian", context=2)
    twin = copy.deepcopy(vae)
    history = repeatably(fit, vae, (frame, context), val=(frame, context))
    assert repeatably(fit, twin, (frame, context), val=turned).val_loss == history.val_loss
    vae = VAE.load(vae.save(tmp_path / "model"))
    assert vae.columns == list("abcdef") and torch.equal(vae.embed(turned), vae.embed((frame, context)))
    assert_close(vae.embed((turned[0].iloc[3], turned[1].iloc[3])), vae.embed(turned)[3:4])
    with pytest.raises(ValueError, match=r"missing \['a'\], unexpected \['g'\]"):
        vae.embed((frame.rename(columns={"a": "g"}), context))


def test_a_change_of_units_moves_the_likelihood_by_its_log():
    x = rows(100, decoder="gaussian").double()
    x[:, 1], x[:, 2], x[:, 3] = 7.0, x[:, 2] > 0, x[:, 3].exp()
    units = torch.tensor([1e-6, 1e9, 1e3, 1e-3, 5, 1], dtype=torch.float64)
    scores = []
    for data in (x, x * units):
        vae = repeatably(tiny, decoder="gaussian")
        fit(vae, data, epochs=10)
        scores.append(vae.evaluate(data).log_likelihood)
    assert scores[0] - scores[1] == pytest.approx(float(units.log().sum()), abs=0.02)


def test_flags_and_constants_get_no_spike():
    x = torch.stack([torch.zeros(200), rows(200)[:, 0]], 1)
    vae = tiny(decoder="gaussian", shape=(2,))
    fit(vae, x, epochs=100, lr=0.03)
    assert vae.log_prob(x, 500).mean() < 2 * math.log(12 / (2 * math.pi)) / 2


def test_timestamps_stay_apart(tmp_path):
    ticks = np.arange(60)
    x = np.stack([1_700_000_000_000 + ticks, ticks], 1)
    vae = tiny("vamp", decoder="gaussian", shape=(2,), missing=True)
    fit(vae, x, epochs=300, lr=0.01)
    vae = VAE.load(vae.save(tmp_path / "model"))
    assert np.abs(vae.reconstruct(x).numpy() - x).mean() < 3
    holed = x.astype(float)
    holed[::2, 0] = np.nan
    filled = vae.impute(holed, 1000).numpy()
    assert (filled[1::2] == x[1::2]).all() and np.abs(filled - x)[::2, 0].mean() < 8


def test_missing_cells_are_integrated_out():
    vae, x = tiny(missing=True, latent=1), rows(200)
    x[::5, 0] = math.nan
    fit(vae, x, epochs=20, lr=0.01)
    cases = x[1].repeat(3, 1)
    cases[:, 0] = torch.tensor([math.nan, 0, 1])
    hidden, zero, one = vae.log_prob(cases, 30_000).exp()
    assert_close(hidden, zero + one, atol=0, rtol=0.05)
    assert_close(vae.impute(cases, 30_000)[:, 0], torch.tensor([one / hidden, 0, 1]), atol=0.03, rtol=0)
    assert cases[0, 0].isnan()
    with pytest.raises(ValueError, match="missing=True"):
        tiny().impute(X)


def test_impute_joins_its_passes(monkeypatch):
    vae, x = tiny(decoder="gaussian", missing=True), rows(3, decoder="gaussian")
    x[:, 0] = math.nan
    whole = vae.impute(x, 20_000)
    monkeypatch.setattr(Tracer, "capacity", 3000)
    assert_close(vae.impute(x, 20_000), whole, atol=0.1, rtol=0)


def test_labels_steer_generation():
    y = torch.arange(200) % 2
    vae = tiny(classes=2)
    fit(vae, (y[:, None].expand(-1, 6), y), epochs=30, lr=0.02)
    assert vae.generate(8, y=0).max() < 0.1 and vae.generate(8, y=1).min() > 0.9
    assert vae.sample(2, y=[1, 0]).mean(1).round().tolist() == [1, 0]
    for call, message in [
        (lambda: vae.decode(torch.zeros(2, vae.latent)), "y is missing"),
        (lambda: fit(tiny(classes=2), X), "y is missing"),
        (lambda: vae.generate(2, y=2), "from 0 to 1"),
        (lambda: vae.generate(2, y=0.5), "integer"),
        (lambda: vae.embed((X, y)), "for 50 rows"),
        (lambda: tiny().generate(2, y=1), "not conditional"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("decoder", ["gaussian", "bernoulli", "negative_binomial"])
def test_draws_and_anomalies_with_independent_cells(decoder):
    """The model is trained on complete rows."""
    x = rows(1500, (8,), decoder)
    vae = VAE(decoder=decoder, shape=8, latent=1, missing=True)
    fit(vae, x[:1000], epochs=25)
    truth = x[1000:]
    holed = truth.masked_fill(torch.rand_like(truth) < 0.3, torch.nan)
    holes, copies = holed.isnan(), torch.stack(vae.impute(holed, draws=30))
    assert torch.equal(copies[0][~holes], truth[~holes]) and vae.decoder(torch.zeros(1)).support.check(copies).all()
    error = (vae.impute(holed) - truth)[holes].square().mean()
    assert error < 0.65 * truth.var() and (copies.mean(0) - truth)[holes].square().mean() < 1.2 * error
    if decoder == "gaussian":  # the noise has a variance of one, and the level is known to within about a fifth
        assert copies.var(0)[holes].mean() == pytest.approx(1.2, abs=0.2)
        many = vae.sample(200_000)
        filtered = many[(many[:, 0] - 4).abs() < 0.2, 1]
        assert vae.sample(5000, given={0: 4.0})[:, 1].mean() == pytest.approx(filtered.mean().item(), abs=0.15)
    shuffled = truth.gather(0, torch.rand_like(truth).argsort(0))
    assert (vae.anomaly(shuffled) > vae.anomaly(truth).median()).float().mean() > 0.8
    assert abs(vae.anomaly(holed).mean() - vae.anomaly(truth).mean()) < 0.25
    assert torch.equal(vae.anomaly(holed, cells=True).isnan(), holes)
