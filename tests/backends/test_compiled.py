"""`fit(compile=...)`. Compiling takes seconds for the smallest model, so the wider trials are in the slow group."""

import copy
import json

import pytest
import torch
from helpers import (
    EVERY_PART,
    OwnEncoder,
    Student,
    fit,
    make_plan,
    python,
    repeatably,
    rows,
    same_weights,
    shake,
    stop_at,
    tiny,
)
from pyro.infer import JitTrace_ELBO, Trace_ELBO
from torch import nn
from torch.testing import assert_close

from pyro_vae import VAE
from pyro_vae.backends import compiled, kernels
from pyro_vae.training import plan

needs_compiler = pytest.mark.skipif(not compiled.has_compiler(), reason="no C++ compiler")
pytestmark = pytest.mark.filterwarnings("error:the step could not be compiled")


def linear():
    return repeatably(tiny, net=("mlp", {"hidden": ()}))


def compiled_and_plain(vae, data, **options):
    twins = copy.deepcopy(vae), copy.deepcopy(vae)
    histories = [
        repeatably(fit, twin, data, compile=choice, **{"batch_size": 16, "lr": None, **options})
        for twin, choice in zip(twins, (True, False), strict=True)
    ]
    assert_close(*(twin.state_dict() for twin in twins), atol=2e-4, rtol=1e-3)
    assert_close(*((history.train_loss, history.skipped) for history in histories), atol=1e-3, rtol=1e-4)
    return histories[0]


@pytest.fixture
def uncompiled(monkeypatch):
    """Run the graphs that Inductor would get as they are, and list them."""
    graphs = []
    monkeypatch.setattr("torch._inductor.compile", lambda module, *_: graphs.append(module) or module)
    monkeypatch.setattr(plan, "has_compiler", lambda: True)
    return graphs


@needs_compiler
def test_a_compiled_run_equals_the_plain_one_and_resumes_exactly(tmp_path, capsys):
    compiled_and_plain(linear(), rows(), epochs=4)
    whole, options = linear(), {"epochs": 4, "batch_size": 16}
    repeatably(fit, whole, rows(), compile=True, progress=True, **options)
    assert "compiling" in capsys.readouterr().err
    with pytest.raises(KeyboardInterrupt):
        repeatably(fit, linear(), rows(), compile=True, run_dir=tmp_path, callbacks=stop_at(2), **options)
    fit(resumed := linear(), rows(), run_dir=tmp_path, resume=True, compile=True, **options)
    assert same_weights(resumed, whole)


@pytest.mark.parametrize("parts", EVERY_PART, ids=str)
def test_the_graph_of_a_whole_step_equals_the_plain_step(parts, uncompiled):
    vae = tiny(**parts)
    x = rows(40, vae.shape, parts.get("decoder", "bernoulli"))
    compiled_and_plain(shake(vae.initialize(x), 0.05), x, lr=1e-4)
    assert len(uncompiled) == 1


class Fragile(Student):
    """Its density is NaN for a fifth of the batches."""

    capturable = True

    def forward(self):
        scale = self.log_scale.exp() * (torch.rand(()) - 0.2).sqrt()
        return torch.distributions.Independent(torch.distributions.Normal(0.0, scale), 1)


def with_users_parts():
    encoder = OwnEncoder(middle=[nn.BatchNorm1d(8), nn.Dropout()])
    encoder.layers[0].bias = None  # a batch norm leaves it only rounding errors as a gradient, which Adam magnifies
    encoder.capturable = True
    return tiny(Fragile, encoder, net=("mlp", {"hidden": ()}))


@pytest.mark.filterwarnings("ignore:.*steps were skipped")
@pytest.mark.parametrize("inductor", [False, pytest.param(True, marks=[pytest.mark.manual, needs_compiler])])
def test_a_users_parts_with_skipped_steps(inductor, request):
    if not inductor:
        request.getfixturevalue("uncompiled")
    assert sum(compiled_and_plain(with_users_parts(), rows(48), epochs=4).skipped)


@pytest.mark.manual
@needs_compiler
def test_inductor_with_a_flow_labels_and_a_callers_optimizer():
    vae, data = shake(tiny("maf", classes=3)), (rows(48), torch.arange(48) % 3)
    compiled_and_plain(vae, data, optimizer=lambda weights: torch.optim.SGD(weights, lr=1e-2))


@pytest.mark.manual
@needs_compiler
@pytest.mark.parametrize(("precision", "onednn"), [("float32", True), ("float32", False), ("auto", True)])
def test_inductor_with_each_way_to_a_product_and_with_bf16(precision, onednn, digits, monkeypatch):
    monkeypatch.setattr(kernels, "_ONEDNN", onednn and torch.backends.cpu.get_cpu_capability().startswith("AVX"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(plan, "has_bf16", lambda device: True)
    vae, options = VAE(net=("mlp", {"hidden": (128,)})), {"batch_size": 128, "precision": precision}
    found, plain = (repeatably(fit, copy.deepcopy(vae), digits.x[:256], compile=c, **options) for c in (True, False))
    assert found.train_loss == pytest.approx(plain.train_loss, rel=1e-4 if precision == "float32" else 3e-3)


@pytest.mark.manual
@needs_compiler
def test_a_second_process_finds_the_compiled_code():
    fit(linear(), rows(), batch_size=16, compile=True)
    code = "from backends.test_compiled import *; from torch._dynamo.utils import counters; "
    code += "fit(linear(), rows(), batch_size=16, compile=True); print(counters['inductor']['fxgraph_cache_miss'])"
    assert python("-c", code).stdout.split() == ["0"]


def test_only_a_long_run_compiles_unasked(monkeypatch):
    monkeypatch.setattr(plan, "has_compiler", lambda: True)
    chosen = lambda vae=None, **options: make_plan(vae or tiny(), rows(), **options).compiled  # noqa: E731
    assert chosen(epochs=30_000) and chosen(epochs=1, compile=True)
    assert not any([chosen(epochs=29_999), chosen(epochs=30_000, compile=False), chosen(epochs=30_000, patience=5)])
    assert not chosen(tiny(Student), epochs=30_000)
    monkeypatch.setattr(plan, "has_compiler", lambda: False)
    assert not chosen(epochs=30_000)


@pytest.mark.parametrize("first", [0, 10**9])
def test_a_resumed_run_compiles_only_if_it_did(first, uncompiled, monkeypatch, tmp_path):
    monkeypatch.setattr(plan, "CAPTURE_STEPS", 0)
    monkeypatch.setattr(plan, "COMPILE_STEPS", first)
    with pytest.raises(KeyboardInterrupt):
        fit(linear(), rows(), run_dir=tmp_path, callbacks=stop_at(1))
    monkeypatch.setattr(plan, "COMPILE_STEPS", 10**9 - first)
    fit(linear(), rows(), run_dir=tmp_path, resume=True)
    assert len(uncompiled) == 2 * (not first)
    assert json.loads((tmp_path / "config.json").read_text())["training"]["compiled"] == (not first)


def test_a_model_that_callbacks_change_is_compiled_once(uncompiled):
    def anneal(vae, history):
        vae.decoder.net.layers[1].dropout = 0.1 * len(history)

    compiled_and_plain(tiny(), rows(48), epochs=4, callbacks=anneal)
    assert len(uncompiled) == 1


def test_a_failure_to_compile_costs_no_run(uncompiled, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="could not be compiled.*ZeroDivisionError"):
        compiled_and_plain(tiny(), rows())


def test_what_cannot_be_compiled_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    for vae, options, message in [
        (tiny(Student), {}, "must be capturable"),
        (tiny(), {"objective": Trace_ELBO()}, "Pyro ELBO"),
        (tiny(), {"objective": JitTrace_ELBO(), "compile": None}, "cannot use a JitTrace_ELBO"),
        (tiny(), {}, r"needs a C\+\+ compiler"),
        (tiny(), {"compile": "yes"}, "True, False or None"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(vae, rows(), **{"compile": True, **options})


def test_rows_and_guessed_labels_are_chosen_inside_the_compiled_step(uncompiled):
    x = rows(200)
    y = torch.where(torch.arange(200) < 30, x[:, 0].long(), -1)
    compiled_and_plain(repeatably(tiny, "maf", classes=2, conditioned=("prior",)), (x, y), epochs=12)
    assert uncompiled[0].graph.find_nodes(op="call_function", target=torch.ops.aten.index_select.default)
