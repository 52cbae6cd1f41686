"""Functions for `beta` and `lr`, and free bits."""

import copy

import numpy as np
import pytest
import torch
from helpers import captured_and_plain, exact_kl, fit, repeatably, rows, same_weights, shake, stop_at, tiny
from torch.testing import assert_close

from pyro_vae.inference.tracer import Tracer
from pyro_vae.training.objectives import Objective


def test_a_function_for_beta_equals_the_warmup_that_it_spells_out(replays):
    ramped, warmed = (repeatably(tiny) for _ in range(2))
    repeatably(fit, ramped, rows(), batch_size=8, beta=lambda done: 3 * min(1, 2 * done + 0.2))
    repeatably(fit, warmed, rows(), batch_size=8, beta=3, warmup=1)
    assert_close(ramped.state_dict(), warmed.state_dict())
    assert len(replays) == 20


def test_a_function_for_lr_is_the_rate_itself(replays):
    vae, states = tiny().initialize(rows()), []
    before = vae.decoder.net.layers[-1].bias.clone()
    keep = lambda model, _: states.append(copy.deepcopy(model))  # noqa: E731
    fit(vae, rows(), epochs=4, lr=lambda done: np.float32(0.125) * (done < 0.25), callbacks=keep)
    moved = (states[0].decoder.net.layers[-1].bias - before).abs()  # Adam's first step is the rate times a sign
    assert_close(moved, torch.full((6,), 0.125))
    assert same_weights(states[0], vae) and len(replays) == 4


def test_a_run_resumes_only_under_the_same_functions(tmp_path):
    options = {"epochs": 4, "lr": lambda done: 0.01 * (1 - done), "beta": lambda done: done, "free_bits": 0.1}
    repeatably(fit, whole := repeatably(tiny), rows(), **options)
    with pytest.raises(KeyboardInterrupt):
        repeatably(fit, repeatably(tiny), rows(), run_dir=tmp_path, callbacks=stop_at(2), **options)
    for name, other in {"lr": lambda done: 0.01, "beta": 1.0, "free_bits": 0}.items():
        with pytest.raises(ValueError, match=f"{name} was"):
            fit(tiny(), rows(), run_dir=tmp_path, resume=True, **options | {name: other})
    fit(resumed := tiny(), rows(), run_dir=tmp_path, resume=True, **options)
    assert same_weights(resumed, whole)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": lambda done: 0.9 - done}, r"beta\(0.901\) must be a non-negative"),
        ({"lr": lambda: 0.1}, "lr must be a number, or a function"),
        ({"lr": lambda done: None}, r"lr\(0\)"),
        ({"beta": lambda done: done, "warmup": 1}, "put the warmup into it"),
        ({"free_bits": -1}, "free_bits"),
        ({"free_bits": 1, "objective": "iwae"}, "leave out objective"),
        ({"free_bits": 1, "only": "prior"}, "free_bits"),
    ],
)
def test_bad_schedules_are_refused_before_the_first_step(options, message):
    vae = tiny()
    before = copy.deepcopy(vae)
    with pytest.raises((ValueError, TypeError), match=message):
        fit(vae, rows(), **options)
    assert same_weights(vae, before)


def test_free_bits_floor_each_latents_kl():
    vae, x = shake(tiny(net="mlp", latent=4), 0.2), rows(4).repeat(20_000, 1)
    kl = exact_kl(vae, x)
    floor = float(kl.detach().sort().values[1:3].mean())
    losses = [
        repeatably(
            Objective(Tracer(vae), torch.tensor(beta), free_bits=floor).differentiable_loss, vae.model, vae.guide, x
        )
        for beta in (1.0, 0.0)
    ]
    found, expected = (losses[0] - losses[1]) / len(x), kl.clamp(min=floor).sum()
    assert_close(found, expected, atol=0.02, rtol=0)
    assert_close(
        *(torch.autograd.grad(v, vae.encoder.net.layers[-1].bias) for v in (found, expected)), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("prior", ["normal", "maf"])
def test_free_bits_keep_latents_in_use_and_the_replay(prior, monkeypatch):
    vae = tiny(prior)
    captured_and_plain(vae, rows(48), monkeypatch, free_bits=0.5)
    history = fit(vae, rows(200), epochs=40, lr=0.02, beta=50, free_bits=0.4)
    assert 0.5 < history.kl[-1] < 0.9
