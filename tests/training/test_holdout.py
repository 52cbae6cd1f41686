"""Which rows are set aside, in one fit and over several."""

import math
import warnings

import pytest
import torch
from helpers import fit, rows, tiny
from torch.utils.data import DataLoader

from pyro_vae import VAE

X = rows(100, decoder="gaussian")


def trained_on(vae, data, **options):
    """The first cell of each row that a step saw."""
    seen = set()
    with vae.encoder.register_forward_pre_hook(lambda part, x: seen.update(x[0][:, 0].tolist() * part.training)):
        fit(vae, data, **options)
    return seen


def test_the_same_data_keeps_its_split(tmp_path):
    vae = tiny(decoder="gaussian")
    first = trained_on(vae, X, val=0.2)
    assert len(first) == 80
    loaded = VAE.load(vae.save(tmp_path / "model"))
    for model, data in [(vae, X), (loaded, X.double().numpy()), (vae.with_prior("maf"), DataLoader(X.flip(0), 16))]:
        assert trained_on(model, data, val=0.2) == first
    assert trained_on(loaded, X, val=0.5) == first  # a larger share would reach rows that it knows
    assert trained_on(loaded, X, val=0.1) > first
    assert len(trained_on(loaded, X, val=0.2)) == 90


def test_equal_rows_fall_on_both_sides():
    x = torch.cat([torch.zeros(50, 6), torch.ones(50, 6)])
    assert trained_on(tiny(), x, val=0.6) == {0, 1}


def test_rows_that_were_trained_on_report_no_held_out_loss(tmp_path):
    vae = tiny(decoder="gaussian")
    fit(vae, X)
    vae = VAE.load(vae.save(tmp_path / "model")).with_prior("mixture")
    with pytest.warns(UserWarning, match="earlier fit trained on all"):
        assert math.isnan(fit(vae, X, val=0.2).val_loss[0])
    with warnings.catch_warnings(action="error"):
        assert math.isfinite(fit(vae, X, val=X + 0.1).val_loss[0])
        assert math.isfinite(fit(vae, X + 0.1, val=0.2).val_loss[0])


@pytest.mark.parametrize("count", [1, 2, 5, 19])
def test_very_few_rows_are_not_memorised(count):
    x = rows(500, (8,), "gaussian")
    vae = VAE(decoder="gaussian", shape=8)
    history = vae.fit(x[:count], progress=False)
    assert (history.best_epoch or len(history)) < 300
    if count == 19:
        truth = torch.distributions.MultivariateNormal(torch.zeros(8), 4 + torch.eye(8)).log_prob(x[19:]).mean()
        assert vae.evaluate(x[19:]).log_likelihood > truth - 5
