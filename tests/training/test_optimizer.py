"""The default optimizer and its schedule."""

import copy

import pytest
import torch
from helpers import make_plan, rows, tiny
from torch.testing import assert_close

from pyro_vae.training import Request, optimizer
from pyro_vae.training.optimizer import AdamW
from pyro_vae.training.schedule import Schedule


@pytest.mark.parametrize("kernel_skips", [True, False], ids=["cpu", "as on mps"])
def test_the_optimizer_equals_torchs_with_clipping_and_a_skip(kernel_skips, monkeypatch):
    if not kernel_skips:
        kernel = torch._fused_adamw_
        monkeypatch.setattr(optimizer, "_kernel_can_skip", lambda _: False)
        monkeypatch.setattr(torch, "_fused_adamw_", lambda *a, grad_scale, found_inf, **k: kernel(*a, **k))
    vae = tiny()
    twin, chosen = copy.deepcopy(vae), make_plan(vae, rows(), epochs=10)
    grads = [torch.zeros_like(p) for p in vae.parameters()]
    ours = AdamW(vae, list(vae.parameters()), grads, chosen)
    groups = [{"params": [p], "weight_decay": chosen.weight_decay * (p.ndim > 1)} for p in twin.parameters()]
    stock = torch.optim.AdamW(groups, betas=chosen.betas)
    for step, size in enumerate([torch.nan, 1, 100, torch.inf, 0.1]):
        for grad, parameter in zip(grads, twin.parameters(), strict=True):
            parameter.grad = grad.normal_().mul_(size).clone()
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), chosen.clip)
        ours.set_lr(Schedule(chosen, Request()).lr(step))
        ours(norm, norm.isfinite())
        for group in stock.param_groups:
            group["lr"] = chosen.lr * (1 - step / 10)  # ten steps rise to the peak at once
        if norm.isfinite():
            stock.step()
    assert_close(vae.state_dict(), twin.state_dict())


def test_the_schedule():
    options = {"epochs": 4000, "warmup": 8, "beta": 2.0, "lr": 1.0}
    chosen = Schedule(make_plan(tiny(), rows(), **options), Request(**options))
    assert [chosen.lr(step) for step in (0, 49, 200, 3000, 4000)] == pytest.approx([0.01, 0.5, 0.95, 0.25, 0])
    assert [chosen.kl_weight(step) for step in (0, 3, 7, 99)] == [0.25, 1, 2, 2]
