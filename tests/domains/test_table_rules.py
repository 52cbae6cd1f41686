"""Calendars, and the zeros and holes that other columns decide, hold in every verb."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import fit, repeatably
from sample_data import people

from pyro_vae import VAE, audit, export


def office(n, seed):
    rng = np.random.default_rng(seed)
    days = pd.bdate_range("2022-01-03", "2023-12-29")
    opened = rng.integers(len(days) - 10, size=n)
    return pd.DataFrame(
        {
            "opened": days[opened],
            "closed": days[opened + rng.integers(1, 8, n)],
            "call": (days[opened] + pd.to_timedelta(rng.integers(9 * 60, 17 * 60, n), "min")).tz_localize("CET"),
            "shift": (days[opened] + pd.to_timedelta(rng.choice([6, 14, 22], n), "h")).tz_localize("America/Chicago"),
            "billed": rng.choice(pd.date_range("2015-01-01", periods=90, freq="MS"), n),
            "quarter": rng.choice(pd.date_range("2010-01-01", periods=50, freq="QE"), n),
        }
    )


def keeps_calendars(rows):
    return (
        (rows.opened.dt.weekday < 5)
        & (rows.closed.dt.weekday < 5)
        & (rows.closed > rows.opened)
        & (rows.call.dt.weekday < 5)
        & rows.call.dt.hour.between(9, 16)
        & rows["shift"].dt.hour.isin([6, 14, 22])
        & rows.billed.dt.is_month_start
        & rows.quarter.dt.is_quarter_end
    )


def households(n, seed):
    rng = np.random.default_rng(seed)
    status, age = rng.choice(["married", "single", "widowed"], n), rng.integers(5, 80, n)
    has_account = rng.random(n) < 0.6
    return pd.DataFrame(
        {
            "spouse_age": np.where(status == "married", (age + 30 + 4 * rng.normal(size=n)).round(1), np.nan),
            "income": np.where(age < 18, 0, rng.gamma(3, 900, n).round(2)),
            "status": status,
            "age": age,
            "has_account": has_account,
            "balance": has_account * rng.normal(0, 500, n).round(2),
        }
    )


def keeps_zeros_and_holes(rows):
    return (
        (rows.spouse_age.isna() == (rows.status != "married"))
        & ((rows.income == 0) == (rows.age < 18))
        & ((rows.balance == 0) | rows.has_account)
    )


@pytest.mark.parametrize(
    ("make", "keeps", "given", "words"),
    [
        (office, keeps_calendars, {"closed": "2023-03-06"}, "call keeps to Mon, Tue, Wed, Thu, Fri; 09:00 to 17:00"),
        (households, keeps_zeros_and_holes, {"age": 12}, "spouse_age is missing where status is one of 'single', 'w"),
    ],
    ids=["calendars", "zeros and holes"],
)
def test_rules_hold_in_every_verb(make, keeps, given, words, tmp_path):
    real, other = make(600, 0), make(400, 1)
    vae = repeatably(VAE.from_data, real)
    repeatably(fit, vae, real, epochs=10)
    vae = VAE.load(vae.save(tmp_path / "model"))
    assert words in str(vae.schema)
    holed = other.mask(np.random.default_rng(0).random(other.shape) < 0.3)
    results = [vae.sample(2000), vae.generate(500), vae.reconstruct(other), vae.sample(200, given=given)]
    for rows in (*results, vae.impute(holed), *vae.impute(holed, draws=1)):
        assert keeps(rows).mean() >= 0.995
    assert max(ours for ours, _ in audit(vae, real, other).rules.values()) <= 0.005
    z = vae.embed(real)
    (found,) = onnxruntime.InferenceSession(export.onnx(vae, tmp_path / "decoder.onnx")).run(None, {"input": z.numpy()})
    assert np.isclose(found, vae.schema.to_tensor(vae.decode(z)), rtol=1e-4, equal_nan=True).mean() > 0.99


def test_a_calendar_shares_out_all_the_probability_among_its_days():
    real = office(600, 0)[["opened"]]
    vae = VAE.from_data(real)
    fit(vae, real)
    days = pd.DataFrame({"opened": pd.date_range("2020-01-01", "2026-01-01")})
    with torch.no_grad():
        chances = 86400 * vae.eval().decoder(torch.zeros(1)).log_prob(vae.schema.to_tensor(days)).exp().numpy()
    weekend = (days.opened.dt.weekday > 4) & days.opened.dt.year.isin([2022, 2023])
    assert chances.sum() == pytest.approx(1, abs=0.01) and chances[weekend].sum() < 1e-9
    assert vae.sample(5000).opened.dt.weekday.value_counts(normalize=True).between(0.17, 0.23).all()
    with pytest.raises(ValueError, match="does not draw"):
        vae.sample(1, given={"opened": "2023-03-05"})


def test_chance_makes_no_rule():
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    frame = pd.DataFrame(
        {
            "time": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(3e7, size=400), "s"),
            "x": x,
            "censored": np.where(x > 0.3, np.nan, x + rng.normal(size=400)),
            "count": rng.poisson(1, 400),
            "group": rng.choice(list("abcdefgh"), 400),
        }
    )
    assert not any(vars(VAE.from_data(frame).schema.layout.rules).values())


def test_means_keep_the_ties_that_the_schema_lists():
    real = people(600)
    vae = VAE.from_data(real)
    fit(vae, real)
    assert "total follows from wage, bonus" in str(vae.schema) and "state follows from zip" in str(vae.schema)
    for rows in (vae.generate(300), vae.reconstruct(real), vae.sample(2000)):
        assert np.isclose(rows.total, rows.wage + rows.bonus).all() and (rows.state.str[1] == rows.zip.str[3]).all()


def test_a_second_fit_learns_values_past_the_old_range():
    rng = np.random.default_rng(0)
    old, new = (pd.DataFrame({"x": rng.uniform(0, top, 1000), "k": rng.integers(3, size=1000)}) for top in (100, 130))
    vae = VAE.from_data(old)
    fit(vae, old, epochs=10)
    assert vae.sample(2000).x.max() <= 100
    fit(vae, new, epochs=30)
    drawn = vae.sample(4000).x
    assert (drawn > 100).mean() == pytest.approx(30 / 130, abs=0.05) and drawn.max() <= 130
    with pytest.raises(ValueError, match="far outside"):
        fit(vae, new.assign(x=1000 * new.x))
