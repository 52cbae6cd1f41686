"""When scales are set, and what they make of constants, flags and other units."""

import copy
import math

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from helpers import fit, repeatably, rows, tiny
from torch import nn

from pyro_vae import VAE
from pyro_vae.training import learning

X = 1000 + 50 * rows(200, decoder="gaussian")


def center(vae):
    return vae.decoder.scaler.center.mean().item()


def xavier(module):
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        nn.init.zeros_(module.bias)


@pytest.mark.parametrize(
    "before",
    [
        lambda vae, _: vae.apply(xavier),
        lambda vae, _: (vae.model(X), vae.apply(xavier), vae.guide(X), vae)[-1],
        lambda vae, path: VAE.load(vae.apply(xavier).save(path / "new")),
        lambda vae, _: (vae.load_state_dict(tiny(decoder="gaussian").state_dict()), vae)[-1],
        lambda vae, _: (fit(vae, X[:1] / 7), vae)[-1],
        lambda vae, path: (fit(vae, X[:8] / 7), VAE.load(vae.save(path / "tried")))[-1],
    ],
    ids=["xavier", "looked at", "saved", "a new state dict", "a trial", "a saved trial"],
)
def test_the_first_real_fit_sets_the_scales(before, tmp_path):
    vae = before(tiny(decoder="gaussian"), tmp_path)
    fit(vae, X)
    assert center(vae) == pytest.approx(1000, abs=20)


def test_later_fits_keep_the_scales(tmp_path):
    vae, restored = tiny(decoder="gaussian"), tiny(decoder="gaussian")
    fit(vae, X)
    restored.load_state_dict(vae.state_dict())
    reused = VAE("maf", copy.deepcopy(vae.encoder), copy.deepcopy(vae.decoder), shape=(6,))
    first = center(vae)
    for model in (vae, VAE.load(vae.save(tmp_path / "old")), vae.with_prior("maf"), restored, reused):
        fit(model, X + 300)
        assert center(model) == first
    assert center(vae.initialize(X + 300)) == pytest.approx(first + 300)


@pytest.mark.parametrize("steps", [1, 3, 5, 12])
@pytest.mark.parametrize(("offset", "expected"), [(3, 0), (1000, 1000)], ids=["suited", "far"])
def test_weights_that_stock_svi_trained_keep_their_scales_if_the_rows_suit_those(offset, expected, steps):
    vae, x = tiny(decoder="gaussian"), offset + rows(decoder="gaussian")
    svi = pyro.infer.SVI(vae.model, vae.guide, pyro.optim.Adam({}), pyro.infer.Trace_ELBO())
    for _ in range(steps):
        svi.step(x)
    fit(vae, x)
    assert center(vae) == pytest.approx(expected, rel=0.01)


def test_calling_the_model_never_changes_the_schema():
    vae, y = tiny(classes=3), torch.arange(40) % 3
    fit(vae, (rows(), y % 2))
    schema, svi = vae.schema, pyro.infer.SVI(vae.model, vae.guide, pyro.optim.Adam({}), pyro.infer.Trace_ELBO())
    for _ in range(8):
        svi.step(rows(), y)
    assert vae.schema is schema and schema.unseen_labels == (2,)


def test_fit_replaces_the_scales_that_from_data_set():
    vae = VAE.from_data(X, decoder="gaussian")
    assert center(vae) == pytest.approx(1000, abs=20)
    fit(vae, X + 5000)
    assert center(vae) == pytest.approx(6000, abs=20)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda frame: frame * 1000, "'a'"),
        (lambda frame: (frame - 1000) / 1000 + 1000, "'a'"),
        (lambda frame: frame.assign(c=frame.c * 1000), "'c'"),
        (lambda frame: frame.assign(f=np.arange(200) % 2 + 2024), "'f'"),
    ],
    ids=["larger", "narrower", "one column", "no longer constant"],
)
def test_data_far_outside_the_scales_is_refused_with_the_cure(change, named):
    frame, vae = pd.DataFrame(X.numpy(), columns=list("abcdef")).assign(f=2024), tiny(decoder="gaussian")
    fit(vae, frame)
    with pytest.raises(ValueError, match=rf"column {named}.*vae\.initialize\(data\)"):
        fit(vae, change(frame))
    assert math.isfinite(fit(vae.initialize(change(frame)), change(frame)).train_loss[-1])


def test_a_context_in_other_units_is_refused():
    vae = tiny(context=6)
    fit(vae, (rows(200), X))
    with pytest.raises(ValueError, match="context"):
        fit(vae, (rows(200), 1000 * X))


def with_column(values):
    x = X.double()
    x[:, 0] = values
    return x


def test_a_constant_is_drawn_as_it_is_and_another_value_is_odd(tmp_path):
    vae, x = tiny(decoder="gaussian"), with_column(2024)
    fit(vae, x, epochs=20)
    vae = VAE.load(vae.save(tmp_path / "model"))
    assert vae.sample(500)[:, 0].unique().tolist() == vae.generate(9)[:, 0].unique().tolist() == [2024]
    assert vae.log_prob(with_column(1900)).max() < vae.log_prob(x).min() - 10
    years = torch.linspace(1000, 3000, 200_001)[:, None].expand(-1, 6)
    density = vae.decoder(torch.zeros(2)).base_dist.log_prob(years)[:, 0].exp()
    assert density.sum().item() * 0.01 == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("noise", [3e-14 * torch.randn(200).double(), 7.62939453125e-6 * (torch.arange(200) % 3 - 1.0)])
def test_rounding_errors_leave_a_constant_constant(noise):
    scores = []
    for x in (with_column(100), with_column(100 + noise.double())):
        vae = repeatably(tiny, decoder="gaussian")
        fit(vae, x)
        scores.append(vae.log_prob(x))
    torch.testing.assert_close(*scores, atol=1e-3, rtol=0)


@pytest.mark.parametrize("imputed", [1, 60])
def test_imputed_means_do_not_sharpen_flags(imputed):
    x = torch.rand(2000, 6).round()
    x[:, 1] = torch.arange(2000) % 3 * 0.1
    x[:, 1] += 3e-8 * (x[:, 1] > 0.15) * x[:, 0]  # the same level, rounded otherwise
    x[:imputed] = x.mean(0) * 1.1
    scaler = tiny(decoder="gaussian").initialize(x).decoder.scaler
    assert (scaler.step * scaler.scale).tolist() == pytest.approx([1, 0.1, 1, 1, 1, 1], rel=1e-5)


def test_a_column_that_seldom_varies_is_no_constant(monkeypatch):
    monkeypatch.setattr("pyro_vae.data.rows.BLOCK", 600)
    x = torch.zeros(20_000, 6)
    x[-1, 0], x[:-1, 1], x[-1, 1], x[7, 2] = 5, math.nan, 9, -1
    decoder = tiny(decoder="gaussian", missing=True).initialize(x).decoder
    assert decoder.constant.tolist() == [False, True, False, True, True, True] and decoder.scaler.center[1] == 9


def test_many_classes_make_the_sample_smaller():
    vae, seen = tiny(classes=500), []
    vae.prior.initialize = lambda x, y: seen.append(y.numel())
    vae.initialize((torch.zeros(100_000, 6), torch.arange(100_000) % 500))
    assert seen[0] <= 2**22


def test_on_mps_the_scales_are_set_on_the_cpu(monkeypatch):
    """MPS has no float64. There is none to test on, so the model only claims to be there."""
    vae, moves = tiny(decoder="gaussian"), []
    there = type("There", (), {"device": torch.device("mps"), "dtype": torch.float32})
    monkeypatch.setattr(vae, "to", lambda device: moves.append(device.type))
    monkeypatch.setattr(learning, "first_tensor", lambda model: torch.zeros(()) if moves == ["cpu"] else there)
    assert center(vae.initialize(X)) > 900 and moves == ["cpu", "mps"]
