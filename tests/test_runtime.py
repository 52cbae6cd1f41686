"""Precision, and torch's process-wide settings."""

import pytest
import torch
from every_verb import KINDS, ask_everything_else, fixed_answers, trained
from helpers import OwnEncoder, fit, make_plan, repeatably, rows, tiny
from torch.testing import assert_close

from pyro_vae import VAE
from pyro_vae.runtime import exact_convolutions
from pyro_vae.training import plan


def test_cudnn_flags_work_while_convolutions_are_exact():
    cudnn = torch.backends.cudnn
    state = lambda: (cudnn.allow_tf32, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)  # noqa: E731
    before = state()
    with exact_convolutions():
        assert state() == (False, "ieee", "ieee")
        with cudnn.flags(enabled=False):
            pass
    assert state() == before


def test_bf16_stays_inside_the_built_in_networks(digits, monkeypatch):
    monkeypatch.setattr(plan, "has_bf16", lambda device: True)
    vae = VAE(encoder=OwnEncoder((784,)), shape=(784,))
    seen = {"own": set(), "inside": set(), "result": set()}
    for key, module in zip(seen, [vae.encoder.layers[0], vae.decoder.net.layers[0], vae.decoder.net], strict=True):
        module.register_forward_hook(lambda m, _, out, key=key: seen[key].add((out.requires_grad, out.dtype)))
    fit(vae, digits.x[:128], val=0.1, epochs=1)
    assert seen["inside"] == {(True, torch.bfloat16), (False, torch.float32)}
    assert seen["own"] == seen["result"] == {(True, torch.float32), (False, torch.float32)}
    assert not make_plan(vae, digits.x, precision="float32").bf16


def test_evaluation_ignores_the_callers_autocast():
    vae = tiny("maf")
    expected = repeatably(vae.log_prob, rows())
    with torch.autocast("cpu"):
        assert torch.equal(repeatably(vae.log_prob, rows()), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_no_verb_depends_on_torchs_default_device(kind, tmp_path):
    """Any tensor that was made on the default device would have no values."""
    vae, x, y = trained(kind)
    with torch.device("meta"):
        fit(vae, (x, y), val=0.2, run_dir=tmp_path)
        found = fixed_answers(vae.load(tmp_path / "model.safetensors"), x, y)
        ask_everything_else(vae.load(tmp_path / "model.safetensors"), x, y, tmp_path)
    assert_close(found, fixed_answers(vae, x, y), equal_nan=True)
