"""`vae.loss`, in a loop that knows only torch."""

import copy
import math

import pytest
import torch
from every_verb import KINDS
from helpers import EVERY_PART, fit, repeatably, rows, tiny
from sample_data import people
from torch.testing import assert_close

from pyro_vae import VAE, datasets


def train(vae, x, y=None, steps=60, lr=0.01, size=64):
    optimizer = torch.optim.AdamW(vae.parameters(), lr)
    for _ in range(steps):
        chosen = torch.randint(len(x), (size,))
        optimizer.zero_grad()
        vae.loss(x[chosen], None if y is None else y[chosen]).backward()
        optimizer.step()


@pytest.mark.parametrize("parts", EVERY_PART, ids=str)
def test_it_has_the_value_and_the_gradient_of_fits_step(parts):
    vae = tiny(**parts)
    x = rows(32, vae.shape, parts.get("decoder", "bernoulli"))
    trainer = vae.trainer(x, batch_size=32, optimizer=lambda weights: torch.optim.SGD(weights, lr=0), compile=False)
    twin = copy.deepcopy(vae)
    twin.zero_grad()
    loss = repeatably(twin.loss, x)
    assert loss.item() == pytest.approx(repeatably(trainer.step, x) / 32, rel=1e-5)
    found = torch.autograd.grad(loss, list(twin.parameters()), materialize_grads=True)
    assert_close(found, [weight.grad for weight in vae.parameters()], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_torch_optimizer_trains_what_from_data_builds_as_fit_does(kind):
    x, y, arguments = KINDS[kind]()
    ours, fitted = (repeatably(VAE.from_data, x, **arguments) for _ in range(2))
    start, size = ours.evaluate((x, y), 4).elbo, min(len(x), 30)
    train(ours, ours.schema.to_tensor(x), None if y is None else ours.schema.read_y(y, len(x)), 40, 0.003, size)
    fit(fitted, (x, y), epochs=40 * size // len(x), batch_size=size, optimizer=lambda p: torch.optim.AdamW(p, 0.003))
    gains = [vae.evaluate((x, y), 4).elbo - start for vae in (ours, fitted)]
    assert gains[0] > 0.6 * gains[1] > 0


def test_a_table_learns_to_impute():
    vae, held = VAE.from_data(people()), people(500, seed=1)
    train(vae, vae.schema.to_tensor(people()), steps=250)
    errors = vae.impute(held.assign(hours=math.nan)).hours - held.hours
    assert errors.std() < 0.8 * held.hours.std()


def test_dropout_and_own_losses_follow_the_mode():
    vae, x = tiny(decoder="table", missing=True), rows(4000, decoder="table")
    train(vae, x, steps=20)
    plain = repeatably(vae.eval().loss, x)
    assert plain.item() == pytest.approx(-vae.evaluate(x, 1).elbo, abs=0.1)
    assert repeatably(vae.train().loss, x) != plain
    vae = tiny(decoder="gaussian")
    dropped = repeatably(vae.loss, x)
    assert dropped != repeatably(vae.eval().loss, x) and not any(module.training for module in vae.modules())
    with torch.no_grad(), torch.autocast("cpu"):
        assert repeatably(vae.train().loss, x) == dropped


def test_a_new_model_takes_its_scales_from_the_first_batch_and_keeps_them():
    vae, x = tiny(decoder="gaussian"), 1000 + 50 * rows(200, decoder="gaussian")
    vae.loss(x[:20])
    centre = vae.decoder.scaler.center.clone()
    assert centre.mean().item() == pytest.approx(1000, abs=60)
    vae.loss(x)
    fit(vae, x)
    assert torch.equal(vae.decoder.scaler.center, centre)


def test_a_label_that_it_trains_on_can_be_drawn():
    vae = tiny(classes=3)
    fit(vae, (rows(), torch.zeros(40)))
    vae.loss(rows(), torch.ones(40))
    assert vae.schema.unseen_labels == (2,)


def test_values_that_the_decoder_cannot_score_are_named():
    with pytest.raises(ValueError, match="holds 255"):
        tiny().loss(255 * rows())


@pytest.mark.manual
def test_lightning(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, vae):
            super().__init__()
            self.vae = vae

        def training_step(self, batch):
            return self.vae.loss(*batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    digits, vae = datasets.mnist()[1], VAE("maf", classes=10)
    trainer = lightning.Trainer(max_epochs=2, default_root_dir=tmp_path, logger=False, accelerator="cpu")
    trainer.fit(Module(vae), torch.utils.data.DataLoader(digits, 128, shuffle=True))
    restored = Module.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, vae=VAE("maf", classes=10)).vae
    assert vae.evaluate(digits[:500], 2).elbo > -130
    assert_close(restored.embed(digits[:5]), vae.embed(digits[:5]))
