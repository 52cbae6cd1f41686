"""Two CPU processes on loopback."""

import json
from types import SimpleNamespace

import pytest
import torch
from helpers import torchrun

from pyro_vae.training import processes

SCRIPT = """
import atexit, json, os, weakref
from helpers import *
atexit.register(lambda: print("the group lives on" if world() else "the group is gone"))
rank = int(os.environ["RANK"])
x, seen, noise = rows(41, decoder="gaussian"), [], []

def new():
    torch.manual_seed(rank)  # the processes start apart
    return tiny("maf", decoder="gaussian")

def leader_only(vae, history):
    assert rank == 0

def watch(encoder, inputs):
    if encoder.training:
        seen.extend(inputs[0][:, 0].tolist())
        noise.append(torch.rand(()).item())

vae = new()
vae.encoder.register_forward_pre_hook(watch)
history = fit(vae, x, val=x[:7], epochs=1, batch_size=8, lr=1e-9, run_dir="run", callbacks=leader_only, progress=True)
result = {"seen": seen, "noise": noise, "run_dir": str(history.run_dir), "rows": x[:, 0].tolist()}
result["losses"] = history.train_loss + history.val_loss
result["expected"] = [-vae.evaluate(part).elbo for part in (x, x[:7])]

options = {"epochs": 40, "batch_size": 8, "val": 0.1, "patience": 40}
whole = new()
result["history"] = fit(whole, x, **options).train_loss
result["weights"] = nn.utils.parameters_to_vector(whole.parameters()).tolist()

from pyro_vae.training.loop import Loop
epoch = Loop._train
def halting(self, *arguments):
    if len(self.history) == 38:
        raise KeyboardInterrupt
    epoch(self, *arguments)
Loop._train = halting
try:
    fit(new(), x, run_dir="resumed", **options)
except KeyboardInterrupt:
    Loop._train = epoch
resumed = new()
assert fit(resumed, x, run_dir="resumed", resume=True, **options).train_loss == result["history"]
assert same_weights(resumed, whole)
world = weakref.ref(torch.distributed.group.WORLD)
Path(f"{rank}.json").write_text(json.dumps(result))
"""


def test_two_processes_train_one_model(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = torchrun("train.py", cwd=tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert sorted(first["seen"] + second["seen"]) == sorted(first["rows"])  # the last batch has one row
    assert not set(first["noise"]) & set(second["noise"])
    assert all(first[key] == second[key] for key in ("losses", "history", "weights"))
    assert first["losses"] == pytest.approx(first["expected"], rel=0.05)
    assert (first["run_dir"], second["run_dir"]) == ("run", "None") and done.stderr.count("epoch 1/1") == 1
    assert done.stdout.count("the group is gone") == 2  # or its threads could abort the exit


SLOW = """
import datetime, time, weakref
from helpers import *
torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=8))
fit(tiny(), rows(), callbacks=lambda _, history: time.sleep(10 * (len(history) == 1)))
world = weakref.ref(torch.distributed.group.WORLD)
torch.distributed.destroy_process_group()
print("done" if world() is None else "the group lives on")
"""


def test_a_slow_callback_outlasts_the_groups_timeout(tmp_path):
    (tmp_path / "train.py").write_text(SLOW)
    assert torchrun("train.py", cwd=tmp_path).stdout.count("done") == 2


@pytest.mark.parametrize(("present", "gpus", "expected"), [(0, 2, 1), (0, 1, 0), (2, 4, 2)])
def test_each_process_takes_its_own_gpu(present, gpus, expected, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(processes, "first_tensor", lambda _: SimpleNamespace(device=torch.device("cuda", present)))
    monkeypatch.setattr(torch, "empty", lambda _, device: SimpleNamespace(device=device))
    assert processes.choose_device(None, None) == torch.device("cuda", expected)
