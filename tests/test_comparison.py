"""`compare`."""

import statistics

import pandas as pd
import pytest
import torch
from helpers import Student, fit, rows, tiny
from torch.utils.data import DataLoader

from pyro_vae import VAE, compare

QUICK = {"epochs": 2, "progress": False, "samples": 5}


def test_compare_gives_what_a_loop_over_seeds_gives():
    train, test = (pd.DataFrame(rows(n, decoder="gaussian").numpy()) for n in (60, 30))
    variants = {"plain": {}, "<b>$β$</b>": {"prior": Student(6), "beta": 4}, "made": lambda: tiny(decoder="gaussian")}
    state = torch.get_rng_state()
    result = compare(variants, train, test, seeds=[3, 5], decoder="gaussian", **QUICK)
    assert torch.equal(state, torch.get_rng_state())
    losses = []
    for seed in (3, 5):
        torch.manual_seed(seed)
        fit(vae := VAE(Student(6), decoder="gaussian", shape=6), train, beta=4)
        torch.manual_seed(seed)
        losses.append(-vae.evaluate(test, 5).elbo)
    assert result.figures()["-ELBO"]["<b>$β$</b>"] == losses
    assert f"{statistics.mean(losses):.2f} ± {statistics.stdev(losses):.2f}" in repr(result)
    assert "<b>" not in result._repr_html_() and result.plot().encode()


def test_compare_resumes(tmp_path):
    variants, train = {"a": {}, "A": {"prior": "maf"}, "../a": {"latent": 1}}, DataLoader(rows(40, (2, 3)), 8)
    whole, epochs = compare(variants, train, rows(9, (2, 3)), seeds=2, **QUICK), []

    def stop(*_):
        epochs.append(1)
        if len(epochs) == 5:
            raise KeyboardInterrupt

    options = {"seeds": 2, "run_dir": tmp_path / "runs", "callbacks": stop, **QUICK}
    with pytest.raises(KeyboardInterrupt):
        compare(variants, train, rows(9, (2, 3)), **options)
    assert compare(variants, train, rows(9, (2, 3)), **options).reports == whole.reports and len(epochs) == 12
    assert len({path.name.lower() for path in tmp_path.glob("runs/*")}) == 3 and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        ({"prior": "mfa"}, {}, "unknown prior"),
        ({"priors": "maf"}, {}, "priors, which neither VAE nor"),
        ({"lr": -1}, {}, "lr must be"),
        ({"classes": 2}, {}, "y is missing"),
        ("maf", {}, "dict of arguments"),
        ({}, {"seeds": [1, 1]}, "seeds"),
    ],
)
def test_compare_refuses_before_it_trains(last, options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        compare({"fine": {}, "last": last}, rows(), rows(), run_dir=tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"types": {"b": "ignore"}}, r"columns \['b'\]"),
        ({"types": {"b": "category"}}, "different values"),
        ({"decoder": "poisson"}, "a probability"),
    ],
)
def test_compare_refuses_likelihoods_of_different_things(other, cause):
    frame = pd.DataFrame(5 + rows(60, (3,), "counts").numpy(), columns=list("abc"))
    with pytest.raises(ValueError, match=f"'plain' and 'other' cannot be compared.*{cause}"):
        compare({"plain": {}, "other": other}, frame, frame)


def test_a_variant_that_fails_is_named_and_costs_no_other():
    variants = {"broken": {"callbacks": lambda *_: 1 / 0}, "fine": {}}
    with pytest.warns(UserWarning, match="'broken' failed under the seed [01]: ZeroDivisionError"):
        result = compare(variants, rows(), rows(9), seeds=2, **QUICK)
    assert result.reports["fine"] == compare({"fine": {}}, rows(), rows(9), seeds=2, **QUICK).reports["fine"]
    assert (
        list(result.failures["broken"]) == [0, 1] and "failed under 2 of 2" in repr(result) and result.plot().encode()
    )
