"""Run folders: recording, resuming, and never losing what is there."""

import copy
import csv
import errno
import json
import os
import shutil
import signal
import threading
from dataclasses import make_dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, fit, python, repeatably, rows, same_weights, stop_at, tiny
from kept_runs import RUNS
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from pyro_vae import VAE, files
from pyro_vae.training import plan

SHAPE = (1, 6, 6)
KEPT = sorted(ROOT.glob("tests/saved/format-*/runs/*.json"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_recording_writes_everything_and_changes_nothing(tmp_path):
    vae = tiny("maf", shape=SHAPE)
    twin = copy.deepcopy(vae)
    history = repeatably(fit, vae, rows(60, SHAPE), val=0.2, run_dir=tmp_path)
    after = torch.rand(())
    repeatably(fit, twin, rows(60, SHAPE), val=0.2)
    assert same_weights(vae, twin) and torch.rand(()) == after
    assert same_weights(VAE.load(tmp_path / "model.safetensors"), vae)
    table = list(csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines()))
    assert [float(row["val_loss"]) for row in table] == history.val_loss
    assert json.loads((tmp_path / "config.json").read_text())["training"]["rows"] == 48
    sheets = {f"{name}/000{k}.png" for name in ("samples", "references", "reconstructions", "manifold") for k in (1, 2)}
    assert {p.relative_to(tmp_path).as_posix() for p in tmp_path.rglob("*.png")} == {"loss.png", "data.png", *sheets}


def test_pictures_use_the_same_examples_and_noise(tmp_path):
    frozen = lambda weights: torch.optim.SGD(weights, lr=0)  # noqa: E731
    data = (rows(99, SHAPE), torch.arange(99) % 3)
    fit(tiny("maf", shape=SHAPE, classes=3), data, val=0.8, optimizer=frozen, run_dir=tmp_path)
    for name in ("samples", "references", "reconstructions"):
        assert len(set(contents(tmp_path / name).values())) == 1


def test_a_second_run_goes_beside_the_first(tmp_path):
    first = fit(tiny(), rows(), run_dir=tmp_path / "run").run_dir
    before, vae = contents(first), tiny()
    assert fit(vae, rows(), run_dir=first).run_dir == tmp_path / "run-2"
    again = tiny()
    assert fit(again, rows(), run_dir=first, resume=True).run_dir == tmp_path / "run-2"
    assert contents(first) == before and same_weights(again, vae) and (first / "marginals.png").exists()


def test_files_of_others_are_not_taken_for_a_run(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.json").write_text("{}")
    assert fit(tiny(), rows(), run_dir=tmp_path / "mine", resume=True).run_dir.name == "mine-2"
    for name in ("seed", "seed-2"):
        fit(tiny(), rows(), run_dir=tmp_path / name)
    assert fit(tiny(), rows(), run_dir=tmp_path / "seed", resume=True).run_dir.name == "seed"


def test_a_live_run_is_locked(tmp_path):
    def intrude(*_):
        with pytest.raises(RuntimeError, match="another process"):
            fit(tiny(), rows(), run_dir=tmp_path, resume=True)

    assert len(fit(tiny(), rows(), run_dir=tmp_path, callbacks=intrude)) == 2


def test_an_unwritable_folder_is_found_before_training(tmp_path):
    (tmp_path / "file").touch()
    vae = tiny()
    before = copy.deepcopy(vae)
    with pytest.raises(OSError, match="run_dir"):
        fit(vae, rows(), run_dir=tmp_path / "file" / "run")
    assert same_weights(vae, before)


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    good = {}

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill(vae, history):
        if len(history) == 1:
            good.update(contents(tmp_path))
            monkeypatch.setattr(os, "fsync", full)

    with pytest.warns(UserWarning, match="No space left"):
        history = fit(tiny(), rows(), epochs=3, run_dir=tmp_path, callbacks=fill)
    assert len(history) == 3 and contents(tmp_path) == good


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (rows, {"val": 0.3, "patience": 2, "lr": 0.3, "epochs": 30}),
        (rows, {"optimizer": torch.optim.NAdam, "objective": "iwae", "warmup": 4}),
        (rows, {"only": "prior"}),
        (lambda: DataLoader(rows(), 8, shuffle=True, generator=torch.Generator().manual_seed(0)), {}),
    ],
)
def test_resuming_is_exact(data, options, tmp_path):
    whole, stopped = (repeatably(tiny, "vamp") for _ in range(2))
    options = {"epochs": 5, **options}
    expected = repeatably(fit, whole, data(), **options)
    with pytest.raises(KeyboardInterrupt):
        repeatably(fit, stopped, data(), run_dir=tmp_path, resume=True, callbacks=stop_at(2), **options)
    resumed = tiny("vamp")  # under another seed
    history = fit(resumed, data(), run_dir=tmp_path, resume=True, **options)
    assert same_weights(resumed, whole) and same_weights(VAE.load(tmp_path / "model.safetensors"), whole)
    for key in ("train_loss", "val_loss", "kl", "best_epoch"):
        assert getattr(history, key) == getattr(expected, key)


@pytest.mark.parametrize(
    ("prior", "data", "epochs", "message"),
    [
        ("maf", rows(), 2, "prior.name was normal and is maf"),
        ("normal", rows(30), 2, "rows was 40 and is 30"),
        ("normal", 1 - rows(), 2, "data.checksum"),
        ("normal", rows(), 3, "epochs was 2 and is 3"),
    ],
)
def test_resuming_another_run_says_what_differs(prior, data, epochs, message, tmp_path):
    fit(tiny(shape=(2, 3)), rows(), run_dir=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        fit(tiny(prior, shape=(2, 3)), data, epochs=epochs, run_dir=tmp_path, resume=True)
    assert contents(tmp_path) == before


def changed(x, row):
    x = x.clone()
    x[row, 0] = 1 - x[row, 0]
    return x


X, Y = rows(3000), torch.arange(3000) % 3


def weighted(weights):
    return DataLoader(TensorDataset(X, Y), 500, sampler=WeightedRandomSampler(weights, 3000))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (((X, Y), None), ((changed(X, -1), Y), None)),
        (((X, Y), None), ((X, Y.roll(1)), None)),
        (((X, Y), None), ((X.flip(0), Y.flip(0)), None)),
        (((X, Y), (X, Y)), ((X, Y), (changed(X, 999), Y))),
        (((X, Y), 0.1), ((X, Y), (X[:300], Y[:300]))),
        (
            [DataLoader(list(zip(X, Y, strict=True)), 500), None],
            [DataLoader(list(zip(1 - X, Y, strict=True)), 500), None],
        ),
        ((weighted(1.0 + Y), None), (weighted(3.0 - Y), None)),
    ],
    ids=["last row", "labels", "order", "val", "kind of val", "loader", "sampler"],
)
def test_other_data_is_never_resumed(first, second, tmp_path):
    fit(tiny(classes=3), first[0], val=first[1], epochs=1, batch_size=500, run_dir=tmp_path)
    with pytest.raises(ValueError, match=r"cannot resume.*data"):
        fit(tiny(classes=3), second[0], val=second[1], epochs=1, batch_size=500, run_dir=tmp_path, resume=True)


def test_augmented_data_resumes_and_the_same_rows_in_another_container_do(tmp_path):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index].numpy() + np.random.default_rng().normal(size=6)

    for name, first, second in [("noisy", Noisy(X), Noisy(X)), ("same", X, X.double().numpy())]:
        with pytest.raises(KeyboardInterrupt):
            fit(tiny(decoder="gaussian"), first, val=0.1, run_dir=tmp_path / name, callbacks=stop_at(1))
        assert len(fit(tiny(decoder="gaussian"), second, val=0.1, run_dir=tmp_path / name, resume=True)) == 2


def test_a_format_1_run_refuses_other_data(tmp_path):
    folder = shutil.copytree(ROOT / "tests/saved/format-1/runs/table", tmp_path / "table")
    vae, data, options = RUNS["table"]()
    for other, changes in [(data + 1, {}), (data[:50], {}), (data, {"val": 0.2})]:
        with pytest.raises(ValueError, match="cannot resume"):
            vae.fit(other, run_dir=folder, resume=True, **options | changes)


def test_a_run_keeps_its_plan_when_the_defaults_change(tmp_path, monkeypatch):
    whole = repeatably(tiny)
    repeatably(fit, whole, rows(200), epochs=4)
    with pytest.raises(KeyboardInterrupt):
        repeatably(fit, repeatably(tiny), rows(200), epochs=4, run_dir=tmp_path, callbacks=stop_at(2))
    monkeypatch.setattr(plan, "SMALL", 0)  # another batch size, and so another rate
    monkeypatch.setattr(plan, "Plan", make_dataclass("Plan", [("new", int, 0)], bases=(plan.Plan,), frozen=True))
    fit(resumed := tiny(), rows(200), epochs=4, run_dir=tmp_path, resume=True)
    assert same_weights(resumed, whole)


def test_a_model_is_never_replaced(tmp_path, capsys):
    fit(tiny(), rows(), val=0.2, patience=1, run_dir=tmp_path)
    tiny().save(tmp_path / "model.safetensors")  # as after some fine-tuning
    before = contents(tmp_path)
    fit(tiny(), rows(), val=0.2, patience=1, run_dir=tmp_path, resume=True)
    assert contents(tmp_path) == before and "had finished" in capsys.readouterr().err
    before.pop(tmp_path / "resume.safetensors")
    (tmp_path / "resume.safetensors").unlink()
    with pytest.raises(FileExistsError, match=r"VAE\.load"):
        fit(tiny(), rows(), run_dir=tmp_path, resume=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("held", ["metrics.csv", "model.safetensors", "loss.png", "config.json"])
def test_a_file_that_is_open_elsewhere_stops_no_other(held, tmp_path, monkeypatch):
    def replace(source, target, replace=Path.replace):
        if target.name == held and target.exists():
            raise PermissionError(errno.EACCES, "used by another process")
        return replace(source, target)

    with pytest.raises(KeyboardInterrupt):
        fit(tiny(), rows(), epochs=3, run_dir=tmp_path, callbacks=stop_at(1))
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match=held):
        patch.setattr(Path, "replace", replace)
        fit(vae := tiny(), rows(), epochs=3, run_dir=tmp_path, resume=True)
    assert same_weights(VAE.load(tmp_path / "model.safetensors"), vae) == (held != "model.safetensors")
    fit(again := tiny(), rows(), epochs=3, run_dir=tmp_path, resume=True)  # which catches up
    assert same_weights(again, vae) and same_weights(VAE.load(tmp_path / "model.safetensors"), vae)
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == 4


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_a_resumed_run_keeps_no_file_mapped(tmp_path):
    options = {"val": 0.2, "patience": 9, "epochs": 3, "optimizer": torch.optim.Adam, "run_dir": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        fit(tiny(), rows(), callbacks=stop_at(1), **options)
    maps = []
    fit(tiny(), rows(), resume=True, callbacks=lambda *_: maps.append(Path("/proc/self/maps").read_text()), **options)
    assert str(tmp_path) not in maps[0]


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS])
@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_file_system_without_locks(code, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    for resume in (False, True):
        assert fit(tiny(), rows(), run_dir=tmp_path, resume=resume).run_dir == tmp_path


def test_only_its_own_leftovers_are_removed(tmp_path):
    fit(tiny(), rows(), run_dir=tmp_path)
    (tmp_path / "another-run").mkdir()
    own, *others = (tmp_path / f"{name}.partial" for name in ("." + "a" * 32, ".download", "another-run/." + "a" * 32))
    for path in (own, *others):
        path.touch()
    fit(tiny(), rows(), run_dir=tmp_path, resume=True)
    assert not own.exists() and all(path.exists() for path in others)


KILLED = """
import os, signal, sys
from helpers import *
syncs, sync = [], os.fsync
def dying(file):
    syncs.append(sync(file))
    if len(syncs) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
os.fsync = dying
fit(repeatably(tiny, "maf"), rows(200), val=0.1, epochs=5, batch_size=4, run_dir="run", resume=True)
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="no SIGKILL")
def test_kill_in_the_middle_of_writes(tmp_path):
    for write in (3, 10, 0):
        done = python("-c", KILLED, write, cwd=tmp_path, check=False)
        assert done.returncode == (-signal.SIGKILL if write else 0), done.stderr
    whole = repeatably(tiny, "maf")
    history = fit(whole, rows(200), val=0.1, epochs=5, batch_size=4)
    assert same_weights(VAE.load(tmp_path / "run" / "model.safetensors"), whole)
    table = csv.DictReader((tmp_path / "run" / "metrics.csv").read_text().splitlines())
    assert [float(row["train_loss"]) for row in table] == history.train_loss
    assert not list(tmp_path.rglob("*.partial")) and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("kept", KEPT, ids=lambda path: f"{path.parents[1].name}-{path.stem}")
def test_stopped_runs_of_earlier_releases_resume(kept, tmp_path):
    folder = shutil.copytree(kept.with_suffix(""), tmp_path / kept.stem)
    call, stopped = RUNS[kept.stem], len((folder / "metrics.csv").read_text().splitlines()) - 1
    ending = json.loads(kept.read_text())
    vae, data, options = call()
    with pytest.raises(KeyboardInterrupt):  # so that it also goes on from a checkpoint of today's format
        vae.fit(data, run_dir=folder, resume=True, callbacks=stop_at(stopped + 1), progress=False, **options)
    vae, data, options = call()
    history = vae.fit(data, run_dir=folder, resume=True, progress=False, **options)
    assert history.run_dir == folder and same_weights(VAE.load(folder / "model.safetensors"), vae)
    if "embedding" in ending:
        torch.testing.assert_close(vae.embed(data)[:3], torch.tensor(ending.pop("embedding")), atol=0.01, rtol=0.01)
    if vae.config.decoder["name"] == "table" and kept.parents[1].name == "format-2":
        ending["train_loss"] = ending["train_loss"][:stopped]  # that format counted the decoder's own loss in it
        history.train_loss = history.train_loss[:stopped]
    for name, losses in ending.items():  # another processor rounds otherwise, and the runs then drift apart
        assert getattr(history, name)[: stopped + 4] == pytest.approx(losses[: stopped + 4], abs=1e-3, nan_ok=True)
    assert min(history.val_loss) == pytest.approx(min(ending["val_loss"]), abs=0.1, nan_ok=True)


def test_training_goes_on_while_an_epoch_is_written(tmp_path, monkeypatch):
    """The first model file is held up until the weights have moved on, and must still be the first epoch's."""
    vae, moved, kept, write = repeatably(tiny), threading.Event(), [], files.write

    def held_up(path, content):
        if path.name == "model.safetensors":
            assert moved.wait(60)
            kept.append(write(tmp_path / f"copy-{len(kept)}", content))
        return write(path, content)

    def beta(done):
        if len(vae.history) and done > 0.7:
            moved.set()
        return 1.0

    monkeypatch.setattr(files, "write", held_up)
    repeatably(fit, vae, rows(), batch_size=10, beta=beta, run_dir=tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        repeatably(fit, first := repeatably(tiny), rows(), batch_size=10, beta=beta, callbacks=stop_at(1))
    assert same_weights(VAE.load(kept[0]), first) and same_weights(VAE.load(kept[-1]), vae)


def test_a_picture_that_fails_does_not_cost_the_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr("pyro_vae.plot.marginals", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(vae := tiny(), rows(), run_dir=tmp_path)
    assert same_weights(VAE.load(tmp_path / "model.safetensors"), vae) and (tmp_path / "resume.safetensors").exists()


def test_one_renamed_level_is_all_that_a_refusal_shows(tmp_path):
    vae, frame, _ = RUNS["frame"]()
    fit(vae, frame, run_dir=tmp_path)
    frame = frame.replace({"right": "rite"}).astype({"side": object})
    other = VAE.from_data(
        frame,
        **{
            kind: (part["name"], part["options"])
            for kind in ("prior", "decoder", "net")
            for part in [getattr(vae.config, kind)]
        },
    )
    with pytest.raises(ValueError, match=r"\['side'\].levels\[1\] was right and is rite\. Repeat") as caught:
        fit(other, frame, run_dir=tmp_path, resume=True)
    assert len(str(caught.value)) < 250


def test_a_refused_resume_leaves_the_default_conditioning(tmp_path):
    folder = shutil.copytree(ROOT / "tests/saved/format-2/runs/plain_array", tmp_path / "run")
    vae, data, _ = RUNS["plain_array"]()
    prior = vae.prior
    with pytest.raises(ValueError, match="epochs was 8"):
        fit(vae, data, run_dir=folder, resume=True)
    assert vae.prior is prior and "prior" in vae.config.conditioned
