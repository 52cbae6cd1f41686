"""The trainer as an `SVI`, and the verbs beside other threads and other Pyro code."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pyro
import pytest
import torch
from helpers import fit, repeatably, rows, same_weights, shake, tiny
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from torch.testing import assert_close

from pyro_vae.runtime import seeded
from pyro_vae.training import Trainer


def test_step_and_evaluate_loss_equal_stock_svi():
    x, y = rows(), torch.arange(40) % 3
    vae = shake(tiny("maf", "iaf", net="mlp", classes=3).initialize((x, y)))
    twin = copy.deepcopy(vae)
    trainer = vae.trainer((x, y), optimizer=lambda weights: torch.optim.SGD(weights, lr=0.04))
    stock = SVI(twin.model, twin.guide, pyro.optim.SGD({"lr": 0.04 / 40}), Trace_ELBO())  # which sums over the rows
    assert isinstance(trainer, SVI)
    for method in ("evaluate_loss", "step", "step", "evaluate_loss"):
        ours, theirs = (repeatably(getattr(svi, method), x, y) for svi in (trainer, stock))
        assert type(ours) is float and ours == pytest.approx(theirs, rel=1e-5)
        assert_close(vae.state_dict(), twin.state_dict())


def test_a_loop_of_your_own(replays):
    vae, x = tiny(), rows(200)
    trainer = vae.trainer(x.numpy(), batch_size=50, lr=0.02)
    before = trainer.evaluate_loss(x)
    for batch in x.repeat(20, 1).split(50):
        trainer.step(batch.numpy())
    assert trainer.evaluate_loss(x) < before - 0.5 * len(x) and len(replays) == 80
    with pytest.raises(ValueError, match="decoder takes only"):
        trainer.step(255 * x)
    for step in range(10):  # a model that changes at every step is not recorded at every step
        vae.decoder.net.layers[1].dropout = step / 20
        trainer.step(x[:50])
    assert len(replays) == 81


def test_steps_past_the_schedules_end_are_refused():
    trainer = tiny().trainer(rows(), epochs=2)
    for _ in range(2):
        trainer.step(rows())
    with pytest.raises(ValueError, match="so is the schedule"):
        trainer.step(rows())


def test_fit_goes_through_step_and_evaluate_loss(monkeypatch):
    calls = []
    for name in ("step", "evaluate_loss"):

        def counted(*arguments, name=name, method=getattr(Trainer, name), **options):  # noqa: B008
            calls.append(name)
            return method(*arguments, **options)

        monkeypatch.setattr(Trainer, name, counted)
    fit(tiny(), rows(), val=0.2, batch_size=16)
    assert calls == ["step", "step", "evaluate_loss"] * 2


def test_verbs_from_many_threads():
    vae, other, x = shake(tiny("maf", decoder="gaussian")), tiny(), rows(64, decoder="gaussian")
    twin = copy.deepcopy(other)
    z, scores = vae.embed(x), {}
    for k in range(1, 65):
        with seeded(k):
            scores[k] = vae.log_prob(x[:k], 5)
    validating = pyro.infer.is_validation_enabled(), torch.distributions.Distribution._validate_args

    def work(k):
        if k == 20:
            return fit(other, rows(), epochs=20)
        assert_close(vae.embed(x[:k]), z[:k])
        with seeded(k):
            assert torch.equal(vae.log_prob(x[:k], 5), scores[k])
        assert vae.log_prob(x[:k], 5).shape == (k,)
        assert vae.sample(k).shape == (k, 6)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(1, 65)))
    assert vae.training and not same_weights(other, twin)
    assert validating == (pyro.infer.is_validation_enabled(), torch.distributions.Distribution._validate_args)


def test_verbs_inside_a_users_trace_and_plate():
    vae, x = shake(tiny("maf")), rows()

    def verbs():
        twin = copy.deepcopy(vae)
        fit(twin, x)
        return [twin.log_prob(x), twin.embed(x), twin.reconstruct(x, sample=True), twin.sample(5)]

    def outer():
        with pyro.plate("batch", 7, dim=-1), poutine.scale(scale=3.0), poutine.condition(data={"z": torch.zeros(2)}):
            assert_close(repeatably(verbs), expected)
            pyro.sample("mine", pyro.distributions.Normal(0.0, 1.0))

    expected = repeatably(verbs)
    trace = poutine.trace(outer).get_trace()
    assert set(trace.nodes) == {"_INPUT", "batch", "mine", "_RETURN"} and trace.nodes["mine"]["value"].shape == (7,)
