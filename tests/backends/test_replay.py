"""A recorded step against the plain one."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    DECODERS,
    ENCODERS,
    EVERY_PART,
    PRIORS,
    OwnEncoder,
    Student,
    captured_and_plain,
    fit,
    make_plan,
    rows,
    shake,
    tiny,
)
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from pyro_vae import VAE, priors
from pyro_vae.backends import kernels
from pyro_vae.backends.branches import Branches, computes
from pyro_vae.backends.capture import record
from pyro_vae.data import Batch
from pyro_vae.inference.tracer import Tracer
from pyro_vae.runtime import CPU, first_tensor
from pyro_vae.training import Request, plan
from pyro_vae.training.processes import Processes
from pyro_vae.training.step import Trainer


@pytest.mark.parametrize("parts", EVERY_PART, ids=str)
def test_replay_equals_the_plain_step(parts, monkeypatch):
    vae = tiny(**parts)
    x = rows(56, vae.shape, parts.get("decoder", "bernoulli"))
    x[::4, 0] = torch.nan if vae.missing else 0
    assert make_plan(vae, x, epochs=200).captured
    captured_and_plain(shake(vae.initialize(x), 0.05), x, monkeypatch, warmup=1.5)


def test_replay_with_labels_and_iwae(monkeypatch):
    data = (rows(48), torch.arange(48) % 3)
    captured_and_plain(tiny("maf", classes=3), data, monkeypatch, objective=("iwae", {"samples": 3}))


@pytest.fixture
def onednn(monkeypatch):
    """Take oneDNN's route on any x86 processor, also where it does not pay."""
    monkeypatch.setattr(kernels, "_ONEDNN", torch.backends.cpu.get_cpu_capability().startswith("AVX"))


@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_replay_at_full_size(precision, digits, onednn, monkeypatch):
    captured_and_plain(VAE("maf"), digits.x[:512], monkeypatch, batch_size=256, precision=precision, epochs=1)


@pytest.mark.parametrize(
    "layer",
    [
        *(nn.BatchNorm1d(8), nn.GroupNorm(2, 8), nn.RMSNorm(8), nn.Dropout(), nn.AlphaDropout(), nn.RReLU()),
        *(nn.ReLU(inplace=True), nn.PReLU(), nn.GELU(), nn.LogSigmoid(), nn.Softmax(-1), nn.MaxPool1d(3, 1, 1)),
        *(
            nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
            nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
        ),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_replay_of_a_users_layers(layer, monkeypatch):
    encoder = OwnEncoder(middle=[layer])
    prior = Student(2)
    encoder.capturable = prior.capturable = True
    vae = tiny(prior, encoder)
    assert make_plan(vae, rows()).captured
    captured_and_plain(vae, rows(48), monkeypatch)


def test_replay_follows_what_a_callback_changes(monkeypatch):
    def meddle(vae, history):
        layer = vae.decoder.net.layers[0]
        layer.weight.data = 2 * layer.weight.data
        vae.decoder.net.layers[1].dropout = 0.6

    captured_and_plain(tiny(), rows(48), monkeypatch, callbacks=meddle)
    with pytest.raises(ValueError, match="a callback froze"):
        fit(tiny(), rows(), callbacks=lambda vae, _: vae.encoder.requires_grad_(False))


class Tempered(Student):
    capturable = True

    def __init__(self, latent):
        super().__init__(latent)
        self.scalar, self.array, self.nested = np.float32(1), np.ones(1), SimpleNamespace(values=[1.0])

    def forward(self):
        scale = float(self.scalar * self.array[0] * self.nested.values[0]) * self.log_scale.exp()
        return torch.distributions.Independent(torch.distributions.Normal(0.0, scale), 1)


class Fading(nn.Module):
    calls = 0

    def forward(self, h):
        self.calls += self.training
        return h / (1 + self.calls)


@pytest.mark.parametrize(
    "meddle",
    [
        lambda vae: setattr(vae.prior, "scalar", np.float32(0.2)),
        lambda vae: vae.prior.array.fill(0.2),
        lambda vae: vae.prior.nested.values.insert(0, 0.2),
        lambda vae: vae.decoder.net.register_forward_hook(lambda _, __, out: 3 * out),
        lambda vae: vae.decoder.log_scale.register_hook(lambda grad: -9 * grad),
        lambda vae: vae.decoder.net.layers.append(Fading()),
        lambda vae: vae.decoder.net.layers.append(nn.ReLU()),
        lambda vae: setattr(vae.decoder.net.layers[1], "forward", torch.tanh),
    ],
    ids=["scalar", "array", "nested", "hook", "weight hook", "stateful layer", "plain layer", "forward"],
)
def test_replay_misses_nothing_that_a_callback_does(meddle, monkeypatch):
    once = lambda vae, history: len(history) == 1 and meddle(vae)  # noqa: E731
    captured_and_plain(tiny(Tempered, decoder="gaussian"), rows(48), monkeypatch, callbacks=once)


def test_a_module_swapped_into_a_built_in_part_runs_its_python(replays):
    vae = tiny()
    vae.encoder.net = nn.Sequential(vae.encoder.net, Fading())
    fit(vae, rows(), batch_size=10)
    assert vae.encoder.net[1].calls == 8 and not replays


class Counting(priors.Normal):
    calls = 0

    def forward(self):
        self.calls += self.training
        return super().forward()


def test_python_state_is_not_captured(monkeypatch):
    monkeypatch.setattr(plan, "CAPTURE_STEPS", 0)
    vae = tiny(Counting)
    before = vae.prior.calls
    fit(vae, rows(40), batch_size=10)
    assert vae.prior.calls - before == 8
    hooked = tiny()
    hooked.decoder.net.register_forward_hook(lambda *_: None)
    for other in (hooked, tiny(Student), tiny(net=lambda a, b: torch.nn.Linear(a[0], b[0]))):
        assert not make_plan(other, rows()).captured


def test_a_false_claim_to_be_capturable_is_an_error(monkeypatch):
    class Branching(Student):
        capturable = True

        def forward(self):
            self.df = 3.0 if self.log_scale.sum() > 0 else 5.0
            return super().forward()

    monkeypatch.setattr(plan, "CAPTURE_STEPS", 0)
    with pytest.raises(ValueError, match="capturable"):
        fit(tiny(Branching), rows())


def test_the_recording_has_the_operations_that_torchs_make_fx_finds():
    x = rows()
    trainer = tiny("maf", "iaf").trainer(x)
    with trainer.stepping():
        ours, torchs = record(trainer._differentiate, [x]), make_fx(lambda x: trainer._differentiate(x) or ())(x)
    torchs.graph.eliminate_dead_code()
    ours, torchs = ([node.target for node in m.graph.nodes if computes(node.target)] for m in (ours, torchs))
    assert ours == torchs and len(ours) > 100


class Lane:
    """Stands in for a CUDA stream. An event is the set of operations that are sure to be over by then."""

    def __init__(self, log):
        self.log, self.over = log, frozenset()

    def wait_event(self, event):
        self.over |= event

    def wait_stream(self, other):
        self.over |= other.over

    def record_event(self):
        self.log.append(self.over)
        self.over |= {len(self.log) - 1}
        return self.over


def test_branches_wait_for_just_the_operations_that_they_depend_on(monkeypatch):
    out = torch.zeros(2)

    def work(x):
        a, b = x.sin(), x.cos()  # 0, 1
        c = a[:2].exp()  # 2 reads a view of 0's result
        a.neg_()  # 3 must let 2 read first
        out.copy_(a[2:] + b[2:] + c)  # 4, 5, 6

    log, x = [], torch.randn(4)
    main, module = Lane(log), record(work, [torch.zeros(4)])
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    Branches(module, main, [Lane(log) for _ in range(3)])(x)
    assert log == [set(), set(), {0}, {0, 2}, *(set(range(n)) for n in (4, 5, 6))] and main.over == set(range(7))
    assert_close(out, x[2:].cos() - x[2:].sin() + x[:2].sin().exp())


@torch.no_grad()
def test_fast_products_on_any_layout(onednn):
    x, weight, bias = torch.randn(2, 300, 256), torch.randn(256, 256), torch.randn(512)[::2]
    for case in [
        (x, weight, bias),
        (x[:, ::2], weight.T),
        (x[0, :1].expand(200, -1), weight[::2].T[:, :1].expand(-1, 256)),
    ]:
        with kernels.fast_products():
            found = F.linear(*case)
        assert_close(found, F.linear(*(tensor.double() for tensor in case)).float(), atol=1e-3, rtol=1e-4)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "parts",
    [{"prior": name} for name in PRIORS]
    + [{"encoder": name, "classes": 3} for name in ENCODERS]
    + [{"decoder": name, "missing": name != "counts"} for name in DECODERS]
    + [{"net": "conv", "shape": (1, 9, 9)}],
    ids=str,
)
def test_a_step_runs_on_the_meta_device(parts):
    """It holds no values, so any scalar read fails, and so does any tensor left on the CPU."""
    vae = tiny(**parts)
    batch = Batch(torch.ones(8, *vae.shape), torch.zeros(8) if vae.classes else None)
    counted = Tracer(vae).open(batch)
    vae.to("meta")
    step = Trainer(Tracer(vae), plan.make_plan(Request(), Tracer(vae), counted, False), Request(), Processes(CPU))
    step.plan = replace(step.plan, bf16=True)
    with step.stepping(), Operations() as operations:
        step.step(*batch.to(first_tensor(vae).device), wait=False)
    assert operations.names.count("_fused_adamw_.default") == 2 and step.totals.is_meta
    tensors = batch.to(first_tensor(vae).device).tensors()
    with step.stepping():
        recorded = record(step._whole_step, tensors)
    with torch.no_grad(), Operations() as operations:
        recorded(*tensors)
    assert "sqrt.default" in operations.names
