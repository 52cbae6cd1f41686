"""On a GPU: pytest -m cuda"""

import copy
import gc
import math
import random
import weakref
from contextlib import contextmanager

import every_verb
import pytest
import torch
from helpers import (
    DECODERS,
    ENCODERS,
    EVERY_PART,
    PRIORS,
    OwnEncoder,
    Student,
    captured_and_plain,
    fit,
    python,
    repeatably,
    rows,
    same_weights,
    shake,
    stop_at,
    suits,
    tiny,
    torchrun,
)
from sample_data import STEPS, cells, people, photos
from torch import nn
from torch.distributions import MultivariateNormal
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

from pyro_vae import VAE, datasets, plot, testing
from pyro_vae.inference import tracer
from pyro_vae.inference.tracer import Tracer
from pyro_vae.training import plan

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:Synchronization debug mode")]
KINDS = {"prior": PRIORS, "encoder": ENCODERS, "decoder": DECODERS}


@pytest.fixture
def replays(monkeypatch):
    """Capture even the shortest run, and list each launch of a CUDA graph."""
    launched, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: launched.append(id(graph)) or replay(graph))
    monkeypatch.setattr(plan, "CAPTURE_STEPS", 0)
    return launched


@pytest.mark.parametrize("parts", [{kind: name} for kind, names in KINDS.items() for name in names], ids=str)
def test_training_on_cuda_gives_a_model_that_the_cpu_agrees_with(parts, tmp_path):
    shape, net = ((1, 9, 9), "conv") if suits(parts.get("decoder"), (1, 9, 9)) else ((9,), "resmlp")
    vae, x = tiny(**parts, net=net, shape=shape), rows(64, shape, parts.get("decoder", "bernoulli"))
    fit(vae, x, val=0.2, run_dir=tmp_path)
    assert next(vae.parameters()).is_cuda and vae.generate(2).is_cpu
    loaded = VAE.load(tmp_path / "model.safetensors")
    assert_close(vae.embed(x), loaded.embed(x), atol=1e-4, rtol=1e-4)
    assert vae.evaluate(x).elbo == pytest.approx(loaded.evaluate(x).elbo, rel=0.01)


@pytest.mark.parametrize("default", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", every_verb.KINDS)
def test_every_verb_on_every_kind_of_data(kind, default, replays, tmp_path):
    torch.set_default_device(default)
    try:
        with torch.device("cpu"):
            x, y, arguments = every_verb.KINDS[kind]()
        vae = VAE.from_data(x, **arguments)
        assert next(vae.parameters()).device.type == default
        fit(vae, (x, y), val=0.2, batch_size=4, run_dir=tmp_path, precision="float32")
        found, loaded = every_verb.fixed_answers(vae, x, y), VAE.load(tmp_path / "model.safetensors")
        every_verb.ask_everything_else(vae, x, y, tmp_path)
    finally:
        torch.set_default_device(None)
    assert next(vae.parameters()).is_cuda and next(loaded.parameters()).is_cpu and replays
    for ours, theirs in zip(found, every_verb.fixed_answers(loaded, x, y), strict=True):
        # Rounding may tip a table's value over to its neighbour.
        assert torch.isclose(ours, theirs, 1e-3, 1e-2, equal_nan=True).float().mean() > 0.99


def test_a_users_part_may_rely_on_the_default_device():
    class Plain(nn.Module):
        def forward(self):
            return MultivariateNormal(torch.zeros(2), scale_tril=torch.eye(2))

    x = rows()
    with torch.device("cuda"):
        vae = tiny(lambda latent: Plain())
        fit(vae, x, val=0.2)
        assert math.isfinite(vae.evaluate(x).elbo) and vae.sample(2).is_cpu


def test_lists_and_indices_may_be_on_the_gpu():
    vae, x, y, some = tiny(classes=["a", "b"]).cuda(), rows(), torch.arange(40) % 2, torch.arange(5, 25)
    expected, pairs = vae.embed((x[some], y[some])), list(zip(x.cuda(), y.cuda(), strict=True))
    for data in (
        (list(x[some].cuda()), list(y[some].cuda())),
        Subset(TensorDataset(x.cuda(), y.cuda()), some.cuda()),
        Subset(pairs, some.cuda()),
        DataLoader(pairs, 8, sampler=SubsetRandomSampler(some.cuda())),
    ):
        assert_close(vae.embed(data), expected)
        assert plot.latent(vae, data).encode() and fit(copy.deepcopy(vae), data).train_loss[-1] > 0


def test_a_compiler_that_fails_costs_no_run(replays, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile", lambda *_: 1 / 0)
    plain, failed = (repeatably(tiny, "maf") for _ in range(2))
    repeatably(fit, plain, rows(64), batch_size=16)
    with pytest.warns(UserWarning, match="could not be compiled.*ZeroDivisionError"):
        repeatably(fit, failed, rows(64), batch_size=16, compile=True)
    assert_close(failed.state_dict(), plain.state_dict(), atol=1e-3, rtol=1e-3)


class Peak(TorchDispatchMode):
    """The most bytes that new tensors hold on the GPU at one time."""

    def __init__(self, model):
        super().__init__()
        self.alive, self.bytes = weakref.WeakKeyDictionary(), 0
        self.old = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if (
                isinstance(tensor, torch.Tensor)
                and tensor.is_cuda
                and tensor.untyped_storage().data_ptr() not in self.old
            ):
                self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.bytes = max(self.bytes, sum(self.alive.values()))
        return result


LARGE = {
    "cells": lambda: (cells(1000, 2000), {}),
    "table": lambda: (people(20_000), {}),
    "photographs": lambda: (photos(200, (32, 32)), {}),
    "digits": lambda: (every_verb.holed(rows(3000, (1, 28, 28))), {"prior": "maf", "encoder": "iaf"}),
}


@pytest.mark.parametrize("kind", LARGE)
def test_every_verb_stays_within_its_memory(kind, monkeypatch):
    """A sixteenth of the usual pieces must take under a sixteenth of a gigabyte."""
    monkeypatch.setattr(tracer, "GPU_BYTES", tracer.GPU_BYTES // 16)
    x, arguments = LARGE[kind]()
    vae, few = VAE.from_data(x, **arguments), x[: len(x) // 10]
    fit(vae, x[:200], epochs=1)
    verbs = {
        "evaluate": lambda: vae.evaluate(few, 10),
        "embed": lambda: vae.embed(x),
        "reconstruct": lambda: vae.reconstruct(x),
        "anomaly": lambda: vae.anomaly(x),
        "generate": lambda: vae.generate(len(x)),
        "sample": lambda: vae.sample(len(x)),
    }
    if vae.missing:
        verbs |= {"impute": lambda: vae.impute(few, 10), "draws": lambda: vae.impute(few[:100], 10, draws=30)}
    for name, verb in verbs.items():
        with Peak(vae) as peak:
            verb()
        print(kind, name, peak.bytes * 16 / 1e9)
        assert 0 < peak.bytes < 1e9 / 16, name


@pytest.mark.parametrize("parts", EVERY_PART, ids=str)
def test_a_graph_equals_the_plain_step(parts, replays, monkeypatch):
    vae = tiny(**parts)
    x = rows(56, vae.shape, parts.get("decoder", "bernoulli"))
    x[::4, 0] = torch.nan if vae.missing else 0
    captured_and_plain(shake(vae.initialize(x), 0.05), x, monkeypatch, warmup=2.5, epochs=3)
    assert len(replays) == 12 - 2 * 2  # each of the two sizes is recorded in one step, and warmed up in another


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"objective": "iwae"},
        {"only": "prior", "epochs": 2},
        {"optimizer": lambda p: torch.optim.Adam(p, fused=True)},
    ],
    ids=["default", "iwae", "prior", "fused"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_whole_step_follows_the_schedule_and_redraws_the_pixels(options, dtype, replays, monkeypatch):
    data = datasets.DynamicImages(rows(88, decoder="continuous_bernoulli"), torch.arange(88) % 3)
    graphed = tiny("maf", classes=3).to(dtype)
    plain, options = copy.deepcopy(graphed), {"epochs": 4, "batch_size": 16, **options}
    repeatably(fit, graphed, data, **options)
    monkeypatch.setattr(plan, "CAPTURE_STEPS", math.inf)
    repeatably(fit, plain, data, **options)
    assert replays and graphed.history.train_loss == pytest.approx(plain.history.train_loss, rel=1e-5)
    assert_close(graphed.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("net", ["resmlp", "conv"])
def test_a_graph_at_full_size_in_bf16(net, digits, replays, monkeypatch):
    captured_and_plain(VAE("maf", net=net), digits.x[:1280], monkeypatch, 1e-2, batch_size=256, epochs=1)
    assert len(replays) == 3


@pytest.mark.parametrize("prior", ["maf", "vamp"])
def test_branches_keep_their_order_when_some_are_slow(prior, replays, monkeypatch):
    on, delays = torch.cuda.stream, random.Random(0)

    @contextmanager
    def dawdling(stream):
        with on(stream):
            torch.cuda._sleep(delays.choice([1, 1, 1, 10**5]))
            yield

    monkeypatch.setattr(torch.cuda, "stream", dawdling)
    captured_and_plain(shake(tiny(prior)), rows(96), monkeypatch)
    assert len(replays) == 10


def test_a_graph_of_a_users_parts_from_a_loader(replays, monkeypatch):
    prior, encoder = Student(2), OwnEncoder(middle=[nn.BatchNorm1d(8), nn.Dropout()])
    encoder.capturable = prior.capturable = True
    loader = DataLoader(list(rows(49)), 16, shuffle=True, pin_memory=True)
    captured_and_plain(tiny(prior, encoder), loader, monkeypatch, epochs=3)
    assert len(replays) == 8


class Waiting(Student):
    def forward(self):  # the solver reads its error code from the device
        scale = torch.linalg.eigvalsh(self.log_scale.exp().diag() + 0.1)
        return MultivariateNormal(0 * scale, scale_tril=scale.diag())


class Drawing(Student):
    def forward(self):
        return MultivariateNormal(0 * self.log_scale + torch.randn(()), scale_tril=self.log_scale.exp().diag())


@pytest.mark.parametrize("kind", [Waiting, Drawing])
def test_what_a_graph_cannot_hold_still_trains(kind, replays, monkeypatch):
    prior = kind(2)
    prior.capturable = True
    captured_and_plain(tiny(prior), rows(64), monkeypatch)
    assert not replays


def test_graphs_follow_a_callback_and_survive_a_result_that_is_kept(replays, monkeypatch):
    kept = []

    def meddle(vae, history):
        layer = vae.decoder.net.layers[0]
        layer.weight.data = 2 * layer.weight.data
        kept.append(vae.encoder(rows(2).cuda()))  # with its autograd history

    captured_and_plain(tiny(), rows(64), monkeypatch, callbacks=meddle)
    assert len(replays) == 4


@pytest.mark.parametrize("optimizer", [None, lambda p: torch.optim.Adam(p, fused=True)], ids=["default", "fused"])
def test_a_step_never_waits_and_skips_what_is_not_finite(optimizer, digits, replays):
    vae = VAE("maf")
    trainer, held = vae.trainer(digits, optimizer=optimizer), Tracer(vae).open(digits)
    held.hold(torch.device("cuda", 0))
    batches = list(held.epoch(256, 0, slice(None)))
    with trainer.stepping():
        for batch in batches[:2]:
            trainer.step(batch, wait=False)
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer.step(batches[2], wait=False)
            trainer.step(batches[-1], wait=False)  # the short batch takes the plain step
        finally:
            torch.cuda.set_sync_debug_mode("default")
        before = copy.deepcopy(vae)
        held.x.fill_(math.nan)
        trainer.step(batches[3], wait=False)
    trainer.backend.forget()
    totals = trainer.read_totals()
    assert len(replays) == 2 and (totals["rows"], totals["skipped"]) == (3 * 256 + 16, 1) and same_weights(vae, before)


def test_resuming_is_exact(replays, tmp_path):
    whole, stopped, resumed = (repeatably(tiny, "maf") for _ in range(3))
    options = {"epochs": 5, "batch_size": 8, "val": 0.1}
    repeatably(fit, whole, rows(), **options)
    with pytest.raises(KeyboardInterrupt):
        repeatably(fit, stopped, rows(), run_dir=tmp_path, callbacks=stop_at(2), **options)
    fit(resumed, rows(), run_dir=tmp_path, resume=True, **options)
    assert replays and same_weights(resumed, whole)


def test_fits_leave_no_memory_behind(replays):
    vae, used = tiny("maf"), []
    for _ in range(4):
        fit(vae, rows(64), batch_size=8)
        gc.collect()
        used.append(torch.cuda.memory_allocated())
    assert used[-1] <= used[1]


@pytest.mark.parametrize("shape", [(6,), (1, 5, 5)])
def test_data_may_be_on_the_gpu(shape, tmp_path):
    vae = tiny("maf", decoder="gaussian", shape=shape, classes=2, missing=True)
    x, y = rows(40, shape, "gaussian"), torch.arange(40) % 2
    x[::3, 0] = math.nan
    there = (x.cuda(), y.cuda())
    fit(vae, there, val=0.2, run_dir=tmp_path)
    for verb in (vae.embed, vae.reconstruct, vae.log_prob, vae.impute):
        assert_close(repeatably(verb, there), repeatably(verb, (x, y)))
    for draw in (plot.reconstructions, plot.latent):
        assert draw(vae, there).save(tmp_path / "picture.png").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_the_checks_take_a_part_that_was_trained_on_the_gpu(kind):
    vae = tiny("maf")
    fit(vae, rows())
    getattr(testing, f"check_{kind}")(vae.get_submodule(kind), latent=2, shape=(6,))
    assert next(vae.parameters()).is_cuda


def test_two_processes_keep_equal_weights(tmp_path):
    """They share one GPU, which Gloo allows and NCCL does not."""
    (tmp_path / "train.py").write_text(
        "from helpers import *\n"
        "torch.distributed.init_process_group('gloo')\n"
        "vae = tiny('maf')\n"
        "fit(vae, rows(41), val=rows(9), epochs=40, batch_size=8, device='cuda:0')\n"
        "vae.save(os.environ['RANK'])\n"
        "assert vae.history.train_loss[-1] < vae.history.train_loss[0] - 0.3\n"
        "torch.distributed.destroy_process_group()\n"
    )
    torchrun("train.py", cwd=tmp_path, gpu=True)
    assert same_weights(VAE.load(tmp_path / "0"), VAE.load(tmp_path / "1"))


def test_a_model_saved_on_a_gpu_loads_without_one(tmp_path):
    path = tiny().cuda().save(tmp_path / "model")
    done = python("-c", f"from helpers import *; print(tuple(VAE.load({str(path)!r}).generate(2).shape))")
    assert "(2, 6)" in done.stdout


def test_unknown_labels_and_a_new_batch(replays):
    adata = cells(400)
    adata.obs["told"] = adata.obs.kind.where(adata.obs.index.astype(int) % 10 == 0)
    vae = VAE.from_data(adata, batch="batch", label="told")
    fit(vae, adata, epochs=45, val=0.1)
    query = cells(100, seed=1)
    query.obs["batch"] = "other"
    mapped = vae.extend(query, progress=False, epochs=40)
    assert replays and next(mapped.parameters()).is_cuda and mapped.embed(adata).equal(vae.embed(adata))
    assert (mapped.predict(query) == query.obs.kind).mean() > 0.9 and mapped.log_prob(query, 3).isfinite().all()
    assert mapped.reconstruct(query, y="stim").isfinite().all() and len(mapped.sample(3, "other")) == 3


@pytest.mark.parametrize("kind", STEPS)
def test_rows_with_steps_give_what_they_give_on_the_cpu(kind, tmp_path):
    data, small = STEPS[kind]
    data = (data, [k % 2 for k in range(len(data))])
    vae = VAE.from_data(data, classes=2, **small)
    fit(vae, data, device="cuda", val=0.2, run_dir=tmp_path)
    twin = VAE.load(tmp_path / "model.safetensors")
    for verb in (VAE.embed, VAE.anomaly, lambda model, rows: model.embed(rows, short=True)):
        torch.testing.assert_close(verb(vae, data), verb(twin, data), atol=0.02, rtol=0.02)
    assert vae.log_prob(data, 2).isfinite().all() and len(vae.predict(data[0])) == len(vae.reconstruct(data, y=1)) == 40
    assert (
        len(vae.sample(3, 0, temperature=0.5)) == len(vae.interpolate((data[0][:1], [0]), (data[0][1:2], [1]), 3)) == 3
    )
    if kind == "series":
        holed = torch.tensor(data[0][0]).index_fill(0, torch.tensor([3, len(data[0][0]) - 1]), torch.nan)
        for filled in (vae.impute(([holed], [0]), 4), *vae.impute(([holed], [0]), draws=2)):
            assert not filled[0].isnan().any()


def test_a_new_model_starts_on_cuda_as_on_the_cpu():
    x, vae = datasets.mnist()[0].x[:1200], VAE(net=("resmlp", {"width": 64}), latent=8)
    found = copy.deepcopy(vae).to("cuda").initialize(x).embed(x)
    assert_close(found.abs().mean(0), vae.initialize(x).embed(x).abs().mean(0), atol=0.1, rtol=0)  # an axis has no sign


@pytest.mark.parametrize("kind", ["flow_matching on a grid", "counts", "table"])
def test_scores_and_draws_on_cuda_agree_with_the_cpus(kind):
    x, arguments = {
        "flow_matching on a grid": (photos(), {"prior": ("flow_matching", {"width": 4, "steps": 1})}),
        "counts": (cells(40), {}),
        "table": (people(40), {}),
    }[kind]
    vae = VAE.from_data(x, **arguments)
    vae.fit(x, epochs=1, device="cuda", progress=False)
    found = vae.evaluate(x, 4).elbo
    assert len(vae.sample(3)) == 3 and found == pytest.approx(vae.cpu().evaluate(x, 4).elbo, rel=0.05)
