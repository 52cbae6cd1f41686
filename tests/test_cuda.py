"""On a GPU: pytest -m cuda"""

import warnings

import pytest
import torch
from helpers import fit, python, rows, tiny

from pyro_vae import VAE, evaluation
from pyro_vae.registry import DECODERS, ENCODERS, PRIORS
from pyro_vae.runtime import running
from pyro_vae.training import Request
from pyro_vae.training.loop import Trainer
from pyro_vae.training.team import Team

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    "parts",
    [
        {kind: name}
        for kind, names in [("prior", PRIORS), ("encoder", ENCODERS), ("decoder", DECODERS)]
        for name in names
    ],
    ids=str,
)
def test_training_on_cuda_gives_a_model_that_the_cpu_agrees_with(parts, tmp_path):
    shape = (1, 9, 9)
    vae, x = tiny(**parts, net="conv", shape=shape), rows(64, shape, parts.get("decoder", "bernoulli"))
    fit(vae, x, val=0.2, run_dir=tmp_path)
    assert next(vae.parameters()).is_cuda and vae.generate(2).is_cpu
    loaded = VAE.load(tmp_path / "model.safetensors")
    torch.testing.assert_close(vae.embed(x), loaded.embed(x), atol=1e-4, rtol=1e-4)
    assert vae.evaluate(x).elbo == pytest.approx(loaded.evaluate(x).elbo, rel=0.01)


def test_a_step_never_waits_for_the_device(digits):
    vae = VAE("maf").cuda()
    trainer = Trainer(vae, evaluation.rows_of(vae, digits), None, Request(), Team(torch.device("cuda", 0)), 0)
    trainer.start(None, None)
    batch = next(trainer.rows.epoch(256, 0, slice(None)))
    with running(vae, training=True, bf16=trainer.plan.bf16), warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            trainer.step.step(batch, 0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert batch.x.is_cuda and trainer.step.totals[2] == 256


def test_a_model_saved_on_a_gpu_loads_without_one(tmp_path):
    path = tiny().cuda().save(tmp_path / "model")
    assert (
        "(2, 6)"
        in python("-c", f"from helpers import *; print(tuple(VAE.load({str(path)!r}).generate(2).shape))").stdout
    )
