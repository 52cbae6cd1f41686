"""The trainer: its choices, its failures and its edges."""

import copy
import gc
import math
import pickle
import signal
import weakref

import pytest
import torch
from helpers import OwnEncoder, Student, fit, python, repeatably, rows, same_weights, tiny
from torch import nn

from pyro_vae import VAE
from pyro_vae.inference.tracer import Tracer
from pyro_vae.training import Request, plan


def test_the_seed_decides_the_weights():
    models = []
    for seed in (1, 1, 2):
        models.append(repeatably(tiny, "maf"))
        torch.manual_seed(seed)
        fit(models[-1], rows(), batch_size=8)
    assert same_weights(models[0], models[1]) and not same_weights(models[0], models[2])


def test_one_epoch_learns_digits(digits):
    vae = VAE(prior="maf")
    fit(vae, digits.x[:9000], epochs=2, batch_size=128)
    assert -vae.evaluate(digits.x[9000:], 2).elbo < 115  # independent pixels give 206


def test_callbacks_and_a_second_fit():
    vae, seen = tiny(), []
    first = fit(vae, rows(200), epochs=10, lr=0.02, callbacks=[lambda model, h: seen.append((model, len(h)))])
    assert seen == [(vae, epoch) for epoch in range(1, 11)] and first.seconds == sorted(first.seconds)
    second = fit(vae, rows(200))
    assert second is vae.history and len(first) == 10 and second.train_loss[0] < first.train_loss[0] - 0.5


def test_patience_keeps_the_best_weights():
    vae, states = tiny(), []
    keep = lambda model, _: states.append(copy.deepcopy(model))  # noqa: E731
    history = fit(vae, torch.ones(9, 6), val=torch.zeros(9, 6), epochs=50, patience=3, warmup=0, callbacks=keep)
    assert history.best_epoch == 1 + history.val_loss.index(min(history.val_loss)) == len(history) - 3
    assert same_weights(vae, states[history.best_epoch - 1])


def test_a_small_table_is_learned_and_not_memorised():
    x = rows(1150, (8,), "gaussian")
    vae = VAE(decoder="gaussian", shape=(8,))
    history = vae.fit(x[:150], progress=False)
    truth = torch.distributions.MultivariateNormal(torch.zeros(8), 4 + torch.eye(8)).log_prob(x[150:]).mean()
    assert history.best_epoch and vae.evaluate(x[150:]).log_likelihood > truth - 0.7


def test_a_million_rows_get_few_epochs():
    vae = tiny()
    many = Tracer(vae).open(torch.zeros(1, 6).expand(10**6, 6))
    assert plan.make_plan(Request(), Tracer(vae), many, False).epochs <= 5


@pytest.mark.parametrize(
    "options",
    [
        *({"epochs": 0}, {"epochs": 1.5}, {"lr": -1}, {"lr": math.nan}, {"batch_size": 0}, {"val": 1.5}),
        *({"val": 0}, {"beta": -1}, {"warmup": -1}, {"patience": 2}, {"precision": "half"}, {"only": "encoder"}),
        *({"objective": "vimco"}, {"objective": ("iwae", {"samples": 0})}, {"resume": True}, {"optimizer": "adam"}),
        *({"device": "cuda:99"}, {"device": "gpu"}, {"callbacks": [1]}, {"lr": 1, "optimizer": torch.optim.SGD}),
    ],
    ids=str,
)
def test_nonsense_arguments_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        fit(tiny(), rows(), **options)


def test_edges():
    vae = tiny("maf", "full", "gaussian", shape=(1,), latent=1)
    assert math.isfinite(fit(vae, torch.tensor([2.0]), batch_size=500).train_loss[-1])
    assert math.isfinite(fit(vae, torch.arange(9.0), batch_size=4).train_loss[-1])
    assert vae.evaluate(torch.ones(1)).rows == 1
    assert vae.generate(0).shape == vae.sample(0).shape == (0, 1)
    walk = vae.interpolate([1.0], [5.0], 3)
    torch.testing.assert_close(walk[[0, 2]], vae.reconstruct([1.0, 5.0]))


def test_a_float64_model(tmp_path):
    vae = tiny("maf", "iaf").double()
    fit(vae, rows(), epochs=5, batch_size=1)
    loaded = VAE.load(vae.save(tmp_path / "model"))
    assert same_weights(vae, loaded) and loaded.log_prob(rows()).dtype == torch.float64


@pytest.mark.parametrize("count", [17, 16])
def test_dropout_and_batch_norm(count):
    vae = tiny(encoder=OwnEncoder(middle=[nn.BatchNorm1d(8), nn.Dropout()]))
    vae.decoder.eval()
    fit(vae, rows(count), batch_size=8)  # 17 rows leave a last batch of one
    assert vae.encoder.layers[1].num_batches_tracked == 4
    torch.testing.assert_close(vae.embed(rows())[:1], vae.embed(rows()[:1]))
    assert vae.encoder.training and not vae.decoder.training


@pytest.mark.parametrize("whole_backbone", [True, False])
def test_a_frozen_batch_norm_keeps_its_statistics(whole_backbone):
    vae = tiny(encoder=OwnEncoder(middle=[nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())]))
    backbone = vae.encoder.layers[1]
    if whole_backbone:
        vae.eval()
        backbone.requires_grad_(False)
    else:
        backbone[1].eval()
    modes = set()
    backbone[2].register_forward_hook(lambda layer, _, out: modes.update([layer.training] * out.requires_grad))
    fit(vae, rows())
    assert backbone[1].running_mean.abs().max() == 0 and modes == {not whole_backbone}


def test_frozen_weights_stay_and_a_users_part_gets_no_decay():
    vae = tiny(Student)
    vae.prior.unused = nn.Parameter(torch.ones(2, 2))
    before = copy.deepcopy(vae.decoder.net.requires_grad_(False))
    with torch.no_grad():
        fit(vae, rows())
    assert same_weights(vae.decoder.net, before) and vae.prior.unused.min() == 1


class Poisoned(OwnEncoder):
    """Gives NaN on the training steps whose numbers are in `bad`."""

    def __init__(self, bad):
        super().__init__(middle=[nn.BatchNorm1d(8)])
        self.bad, self.steps = bad, 0

    def forward(self, x):
        self.steps += self.training
        return super().forward(x * math.nan if self.training and self.steps in self.bad else x)


@pytest.mark.parametrize("optimizer", [None, torch.optim.Adam, lambda p: torch.optim.Adam(p, fused=True)])
def test_divergence(optimizer):
    rare = tiny(encoder=Poisoned([1, 7]))
    with pytest.warns(UserWarning, match="2 steps were skipped"):
        history = fit(rare, rows(), batch_size=10, epochs=3, optimizer=optimizer)
    assert history.skipped == [1, 1, 0] and all(map(math.isfinite, history.train_loss))
    persistent = tiny(encoder=Poisoned(range(5, 999)))
    with pytest.raises(FloatingPointError, match=r"epoch 6.*first bad step was number 5 .*lower lr"):
        fit(persistent, rows(), batch_size=10, epochs=30, optimizer=optimizer)
    assert all(t.isfinite().all() for vae in (rare, persistent) for t in vae.state_dict().values())


def test_scattered_bad_steps_name_the_first():
    with pytest.raises(FloatingPointError, match="first bad step was number 43 "):
        fit(tiny(encoder=Poisoned([*range(43, 80, 2), 44])), rows(80), batch_size=2)


def test_a_collapsed_posterior_is_reported():
    vae = tiny()
    with pytest.warns(UserWarning, match="collapsed"):
        fit(vae, rows(), beta=100, epochs=50, batch_size=10, lr=0.02)
    assert "collapsed" in repr(vae.evaluate(rows()))


def test_ctrl_c_inside_a_step_leaves_a_usable_model():
    class Interrupting(Student):
        def forward(self):
            if self.training and len(vae.history) == 2:
                signal.raise_signal(signal.SIGINT)
            return super().forward()

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    vae = tiny(Interrupting)
    with pytest.raises(KeyboardInterrupt):
        fit(vae, rows(), epochs=5)
    assert len(vae.history) == 2 and math.isfinite(vae.evaluate(rows()).elbo)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler


def test_a_log_file_gets_plain_lines(capsys):
    vae = tiny()
    history = fit(vae, rows(), progress=True)
    log = capsys.readouterr().err
    assert "\r" not in log and log.count("\n") == 1 and f"loss {history.train_loss[-1]:.2f}" in log
    assert f"{history.train_loss[-1]:.2f}" in repr(history) and "resmlp" in repr(vae)


def test_copies_train_on_their_own():
    vae = tiny("vamp")
    fit(vae, rows())
    vae.model(rows())  # Pyro's store now knows its weights
    before = copy.deepcopy(vae)
    for twin in (copy.deepcopy(vae), pickle.loads(pickle.dumps(vae))):
        assert same_weights(twin, vae)
        fit(twin, rows())
        assert not same_weights(twin, vae) and same_weights(vae, before)


def test_nothing_piles_up():
    def tensors():
        gc.collect()
        return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())

    vae, counts = tiny("maf"), []
    fit(vae, rows(500), epochs=4, batch_size=2, callbacks=lambda *_: counts.append(tensors()))
    assert counts[-1] <= counts[1]
    weight = weakref.ref(next(vae.parameters()))
    del vae
    assert tensors() < counts[0] and weight() is None


GUEST = """
import sys, torch, matplotlib
{first}
def state():
    flags = torch.distributions.Distribution._validate_args, torch.backends.mkldnn.enabled
    return (*flags, torch.get_num_threads(), torch.get_default_dtype(), torch.get_float32_matmul_precision(),
            torch.backends.cudnn.benchmark, matplotlib.rcParams._get("backend"), "matplotlib.pyplot" in sys.modules)
before = state()
from helpers import *
import pyro
assert state() == before, "the import"
checks = [module.is_validation_enabled for module in (pyro.distributions, pyro.infer, pyro.poutine.util)]
flags = [check() for check in checks]
vae = tiny("maf")
fit(vae, rows(), run_dir="run")
vae.evaluate(rows()), vae.generate(2)
assert state() == before and flags == [check() for check in checks] and not pyro.get_param_store().keys()
"""


@pytest.mark.parametrize("first", ["", "import pyro, zuko", "import zuko"])
def test_the_process_is_left_as_it_was(first, tmp_path):
    done = python("-c", GUEST.format(first=first), cwd=tmp_path, check=False)
    assert done.returncode == 0, done.stderr


def test_inference_mode_is_named():
    vae = tiny()
    with torch.inference_mode():
        made_inside = tiny()
        with pytest.raises(ValueError, match=r"inference_mode.*outside that block"):
            fit(vae, rows())
    with pytest.raises(ValueError, match=r"made under torch\.inference_mode"):
        fit(made_inside, rows())
