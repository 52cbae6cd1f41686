"""Saved models, sound and damaged."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import ROOT, repeatably, rows, same_weights, shake, tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from kept_outputs import kept_frame, layout_outputs, outputs, run_outputs, steps_outputs, subclass_outputs
from kept_runs import RUNS
from sample_data import STEPS, TwoLevelVAE, cells, photos

from pyro_vae import VAE, files, registry

KEPT = sorted((ROOT / "tests/saved").glob("format-*/*.safetensors"))
KEPT_STEPS = sorted(ROOT.glob("tests/saved/*/steps/*.safetensors"))


@pytest.mark.parametrize("path", KEPT, ids=lambda path: path.stem)
def test_models_of_earlier_releases_open_whole(path):
    kept = json.loads(path.with_suffix(".json").read_text())
    x, y, z = (None if kept[key] is None else torch.tensor(kept[key]) for key in "xyz")
    for key, found in outputs(VAE.load(path).eval(), x, y, z).items():
        torch.testing.assert_close(found, torch.tensor(kept[key]).to(found), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/saved/*/layouts/*.safetensors")), ids=lambda path: path.stem)
def test_tables_images_and_genes_of_earlier_releases_open_whole(path):
    vae, kept = VAE.load(path), json.loads(path.with_suffix(".json").read_text())
    data = kept_frame() if vae.missing else cells(30, 12) if vae.columns else photos() / 255
    assert not vae.missing or vae.sample(5).dtypes.astype(str).equals(data.dtypes.astype(str))
    for key, found in layout_outputs(vae, data).items():
        torch.testing.assert_close(found, torch.tensor(kept[key]).to(found), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/saved/*/runs/*/outputs.json")), ids=lambda p: p.parent.name)
def test_the_models_of_kept_runs_open_whole(path):
    vae, kept = VAE.load(path.with_name("model.safetensors")), json.loads(path.read_text())
    for key, found in run_outputs(vae, RUNS[path.parent.name]()[1]).items():
        torch.testing.assert_close(
            found, torch.tensor(kept[key], dtype=found.dtype), atol=1e-3, rtol=1e-4, equal_nan=True
        )


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/saved/*/subclasses/*.safetensors")), ids=lambda p: p.parts[-3])
def test_a_subclass_of_an_earlier_release_opens_whole(path):
    kept = torch.tensor(json.loads(path.with_suffix(".json").read_text()))
    torch.testing.assert_close(subclass_outputs(TwoLevelVAE.load(path)), kept, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("path", KEPT_STEPS, ids=lambda path: path.stem)
def test_series_and_tokens_of_earlier_releases_open_whole(path):
    found, kept = steps_outputs(VAE.load(path), STEPS[path.stem][0]), json.loads(path.with_suffix(".json").read_text())
    torch.testing.assert_close(found, torch.tensor(kept).to(found), atol=1e-3, rtol=1e-4)


def test_every_built_in_part_has_a_kept_model():
    kept = [files.read("model", path)[1]["arguments"] for path in KEPT + KEPT_STEPS]
    for names in (registry.PRIORS, registry.ENCODERS, registry.DECODERS, registry.NETS):
        assert {arguments[names.kind]["name"] for arguments in kept} == set(names)


def test_random_permutations_survive_and_loading_draws_nothing(tmp_path):
    vae = shake(tiny(("maf", {"randperm": True}), "iaf", latent=6))
    path, state = vae.save(tmp_path / "new folder" / "model"), torch.get_rng_state()
    loaded = VAE.load(path)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(repeatably(vae.generate, 4), repeatably(loaded.generate, 4))
    assert torch.equal(vae.embed(rows()), loaded.embed(rows()))


def test_tied_weights_are_saved(tmp_path):
    vae = tiny()
    vae.decoder.net.layers[1].gate = vae.encoder.net.layers[1].gate
    assert same_weights(VAE.load(vae.save(tmp_path / "model")), vae)


def edited(change):
    def write(path):
        tensors, content = files.read("model", path)
        change(content)
        path.write_bytes(files.encode("model", tensors, content))

    return write


def option(kind, **options):
    return edited(lambda content: content["arguments"][kind]["options"].update(options))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x07"), "checksum"),
        (lambda path: torch.save({}, path), "pickle"),
        (lambda path: path.write_bytes(pickle.dumps([1])), "pickle"),
        (lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path), "did not write"),
        (edited(lambda content: content.update(format=files.FORMAT + 1)), "newer"),
        (edited(lambda content: content.pop("arguments")), "do not fit"),
        (edited(lambda content: content["arguments"].update(shape=[10**5, 10**5])), "what the file holds"),
        (edited(lambda content: content["arguments"]["prior"].update(name="os.system")), "unknown prior"),
        (option("net", width=10**6), "what the file holds"),
        (option("net", blocks=5000), "what the file holds"),
        (option("prior", hidden_features=[10**5, 10**5]), "what the file holds"),
        (option("prior", transforms=10**9), "transforms"),
    ],
)
def test_bad_files_are_named(spoil, cause, tmp_path):
    path = tiny("maf").save(tmp_path / "bad.safetensors")
    spoil(path)
    with pytest.raises(ValueError, match=f"bad.safetensors.*{cause}"):
        VAE.load(path)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_damage_never_gives_another_model(tmp_path_factory, data):
    content = bytearray(KEPT[0].read_bytes())
    header = 8 + int.from_bytes(content[:8], "little")
    position = data.draw(st.integers(0, header) | st.integers(0, len(content) - 1))
    content[position : position + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=2))
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content)
    try:
        loaded = VAE.load(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        assert same_weights(loaded, VAE.load(KEPT[0]))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("every-kind", lambda layout: layout.update(library="excel")),
        ("every-kind", lambda layout: layout["columns"][0].update(kind="money")),
        ("every-kind", lambda layout: layout["columns"][1].update(levels=[])),
        ("every-kind", lambda layout: layout["columns"][0].update(dtype="float65")),
        ("every-kind", lambda layout: layout["columns"][6].update(dtype={"ordered": True})),
        ("every-kind", lambda layout: layout["columns"][7].update(zone="Europe/Atlantis")),
        ("every-kind", lambda layout: layout["columns"].pop()),
        ("flow-on-a-grid", lambda layout: layout.update(white=7)),
        ("flow-on-a-grid", lambda layout: layout.update(shape=[5, 5, 3])),
        ("named-genes", lambda layout: layout.pop("genes")),
    ],
)
def test_an_edited_layout_is_refused_when_it_is_loaded(name, change, tmp_path):
    path = Path(shutil.copy(ROOT / f"tests/saved/format-2/layouts/{name}.safetensors", tmp_path))
    edited(lambda content: change(content["arguments"]["layout"]))(path)
    with pytest.raises(ValueError, match=f"cannot load .*{name}"):
        VAE.load(path)
