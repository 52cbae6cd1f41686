"""A kind of data plugs in from outside, and the built-in ones keep the same rules."""

import runpy
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from every_verb import KINDS
from helpers import ROOT, SMALL, OwnDecoder, fit, python, rows
from sample_data import people, photos
from torch.testing import assert_close
from torch.utils.data import DataLoader

from pyro_vae import VAE, Domain, datasets, decoders, plot, priors, register_domain, testing
from pyro_vae.data.domain import DOMAINS
from pyro_vae.registry import DECODERS, PRIORS

LIGHT = {"net": ("resmlp", SMALL["resmlp"]), "prior": "normal"}


@pytest.fixture(autouse=True)
def _forget_new_domains():
    before = dict(DOMAINS)
    yield
    DOMAINS.clear()
    DOMAINS.update(before)


@pytest.fixture
def example():
    return runpy.run_path(str(ROOT / "examples" / "domain.py"))


@pytest.mark.parametrize("kind", KINDS)
def test_the_built_in_domains_pass_the_check(kind):
    x, y, arguments = KINDS[kind]()
    testing.check_domain(x if y is None else (x, y), **arguments)


@pytest.mark.parametrize(
    ("data", "domain", "decoder"),
    [
        (lambda: pl.from_pandas(people(60)), "table", "table"),
        (lambda: pa.table(people(60).reset_index(drop=True)), None, "table"),
        (lambda: rows(30, decoder="counts"), "counts", "counts"),
        (lambda: rows(30, decoder="counts"), "table", "table"),
        (lambda: scipy.sparse.csr_matrix(rows(30, decoder="counts").numpy()), None, "counts"),
        (lambda: rows(30, (4, 5), "pixels"), "array", "gaussian"),
        (lambda: rows(30, (6, 4, 5), "pixels"), "images", "pixels"),
        (lambda: photos(size=(6, 6)) / 255, None, "pixels"),
    ],
)
def test_a_domain_may_be_named(data, domain, decoder):
    assert VAE.from_data(data(), domain=domain, **LIGHT).config.decoder["name"] == decoder
    testing.check_domain(data(), domain=domain, **LIGHT)


def test_the_example_fills_in_one_modality_from_the_other(example, digits, tmp_path):
    data = example["tagged"](datasets.Images(digits.x[:9000], digits.y[:9000]), lacking=0.1)
    vae = VAE.from_data(data)
    fit(vae, data, epochs=5, run_dir=tmp_path)
    vae, x, y = VAE.load(tmp_path / "model.safetensors"), digits.x[-300:], digits.y[-300:]
    filled = vae.impute({"image": x}, 20)
    assert torch.equal(filled["image"], x) and (filled["tags"].argmax(1) == y).float().mean() > 0.7
    means = torch.stack([digits.x[digits.y == k].mean(0) for k in range(10)]).flatten(1)
    drawn = vae.impute({"tags": torch.eye(10)}, 500)["image"].flatten(1)
    assert (torch.cdist(drawn, means).argmin(1) == torch.arange(10)).sum() >= 8
    right, wrong = ({"image": x, "tags": torch.eye(10)[labels]} for labels in (y, (y + 1) % 10))
    assert (
        vae.anomaly(wrong, cells=True)["tags"].sum(1) > vae.anomaly(right, cells=True)["tags"].sum(1)
    ).float().mean() > 0.8
    assert {key: value.shape for key, value in vae.sample(3).items()} == {"image": (3, 1, 28, 28), "tags": (3, 10)}
    assert plot.reconstructions(vae, right).image and (tmp_path / "samples" / "0005.png").exists()
    error = python("-c", f"import pyro_vae; pyro_vae.VAE.load({str(tmp_path / 'model.safetensors')!r})", check=False)
    assert "register_domain('tagged')" in error.stderr


class Words(Domain):
    """Strings of one length, as one-hot letters."""

    def __init__(self, letters):
        self.letters = letters

    @classmethod
    def detect(cls, data, named, letters="ab"):
        return cls(letters) if named or isinstance(data[0], str) else None

    def defaults(self, rows):
        return {"latent": min(len(rows), 2), **LIGHT}

    def offers(self):
        return {"letters": self.letters}

    def read(self, data):
        return np.array([[cell == letter for cell in word for letter in self.letters] for word in data])

    def restore(self, x, like):
        return ["".join(self.letters[k] for k in row) for row in x.reshape(len(x), -1, len(self.letters)).argmax(2)]


WORDS = ["abc", "cab", "bca", "aac"] * 5


def test_a_domain_gets_its_hints_its_containers_and_the_pairs_x():
    register_domain("words")(Words)
    offered = []

    def decoder(latent, shape, letters):
        offered.append(letters)
        return OwnDecoder(latent, shape)

    vae = VAE.from_data((WORDS, [0, 1] * 10), letters="abc", decoder=decoder)
    assert vae.shape == (9,) and offered == ["abc"] and vae.schema.layout.letters == "abc"
    testing.check_domain((WORDS, [0, 1] * 10), letters="abc", classes=2)
    loader = DataLoader(list(zip(WORDS, [0, 1] * 10, strict=True)), 8, shuffle=True)
    vae = VAE.from_data(loader, domain="words", letters="abc", classes=2)
    fit(vae, loader)
    assert_close(vae.embed(loader), vae.embed((WORDS, [0, 1] * 10)))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"restore": lambda self, x, like: Words.restore(self, x, like)[::-1]}, "does not restore what it reads"),
        ({"describe": lambda self: {"letters": {1}}}, "does not survive saving"),
        ({"rebuild": classmethod(lambda cls, description: cls("cba"))}, "comes back changed"),
        ({"defaults": lambda self, rows: {"decoder": "none"}}, "cannot build"),
        ({"pictures": lambda self, x: x if len(x) == 1 else 1 / 0}, "cannot be"),
    ],
)
def test_the_check_names_each_fault(fault, message):
    register_domain("faulty")(type("Faulty", (Words,), fault))
    with pytest.raises(AssertionError, match=message):
        testing.check_domain(WORDS, letters="abc")


def test_a_users_class_of_a_built_in_name_breaks_no_saved_model():
    @register_domain("mine")
    @dataclass
    class Table(Domain):
        @classmethod
        def detect(cls, data):
            return None

    assert len(VAE.load(ROOT / "tests/saved/format-2/layouts/every-kind.safetensors").sample(2)) == 2
    assert register_domain("mine")(Table) is Table and VAE.from_data(rows(), types={}).shape == (6,)
    for call, message in [
        (lambda: register_domain("table")(Table), "choose another name"),
        (lambda: register_domain("mine")(Words), "choose another name"),
        (lambda: register_domain(Table), "takes a name"),
        (lambda: VAE.from_data(rows(), domain="mine"), "'mine' does not recognise this Tensor"),
        (lambda: VAE.from_data(rows(), domain="tables"), "unknown domain 'tables'"),
        (lambda: VAE.from_data(rows(), domain="array", types={0: "real"}), "types, which neither"),
        (lambda: VAE(shape=6, layout=type("Unnamed", (Table,), {})()), "register_domain"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_the_catalogues_have_every_built_in_part():
    for catalogue, registry in ((priors, PRIORS), (decoders, DECODERS)):
        assert {getattr(catalogue, name) for name in catalogue.__all__} == set(registry.built_in.values())
    assert {"Table", "Pixels", "Counts"} < set(dir(decoders)) and not hasattr(priors, "Table")
