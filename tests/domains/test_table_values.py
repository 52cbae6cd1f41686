"""A table's values come back as they were held, and its rules hold in every verb."""

import datetime
import enum
import uuid

import dateutil.tz
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from helpers import fit, repeatably
from sample_data import people

from pyro_vae import VAE, audit, export

K = np.arange(200)
DAYS = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(K * 7 % 300, "D"))
FILLED = K % 10 == 0


class Colour(enum.Enum):
    RED, BLUE = "r", "b"


class Size(str, enum.Enum):  # noqa: UP042
    SMALL, LARGE = "s", "l"


def samples(column, tmp_path, library=pd):
    frame = library.DataFrame({"value": column, "other": K % 3})
    vae = VAE.from_data(frame)
    fit(vae, frame)
    vae = VAE.load(vae.save(tmp_path / "model"))
    assert vae.log_prob(frame, 2).min() > -40
    return vae, frame, vae.sample(2000)["value"]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(2**60 + K % 5),
        pd.Series(2**60 + K % 5, dtype="category"),
        pd.Series(2**60 + K % 5, dtype="Int64").mask(FILLED),
        pd.Series([uuid.UUID(int=k % 4 + 2**100) for k in K.tolist()]),
        pd.Series([Colour.RED, Colour.BLUE] * 100),
        pd.Series([Size.SMALL, Size.LARGE] * 100, dtype=object),
        pd.Series([datetime.time(8 + k % 4, 30) for k in K]),
        pd.Series(["2024-01-01", "2024-01-01 12:30"] * 100).str.replace(r"01$", "01 00:00", regex=True),
    ],
    ids=["long", "long category", "long with holes", "uuid", "enum", "text enum", "time", "text"],
)
def test_samples_are_the_real_values(column, tmp_path):
    _, _, drawn = samples(column, tmp_path)
    assert drawn.dtype == column.dtype and drawn.dropna().isin(column.dropna()).mean() > 0.99
    assert set(column.dropna()) <= set(drawn.dropna())


@pytest.mark.parametrize(
    ("ordinary", "fill"),
    [
        (pd.Series(K % 37 / 4), 1e20),
        (pd.Series(K % 37), -999),
        (pd.Series(K % 37), 2**63 - 1),
        (DAYS.astype("datetime64[ns]"), pd.Timestamp.max),
        (DAYS.astype("datetime64[ns]"), pd.Timestamp.min),
        (DAYS.dt.date, datetime.date.max),
        (DAYS.dt.strftime("%Y-%m-%d"), "0001-01-01"),
        (DAYS.astype("datetime64[us]"), datetime.datetime.max),
    ],
    ids=lambda value: "" if isinstance(value, pd.Series) else str(value),
)
def test_a_fill_value_stays_apart(ordinary, fill, tmp_path):
    vae, frame, drawn = samples(ordinary.mask(FILLED, fill), tmp_path)
    assert drawn.dtype == ordinary.dtype and (drawn == fill).mean() == pytest.approx(0.1, abs=0.04)
    for values in (drawn, vae.impute(frame.assign(value=None)).value, vae.reconstruct(frame).value):
        assert (values.between(ordinary.min(), ordinary.max()) | (values == fill)).all()
    assert drawn.nunique() > 30 and (vae.sample(3, given={"value": fill}).value == fill).all()


def test_polars_keeps_long_integers_and_times(tmp_path):
    for column in (pl.Series(2**60 + K % 5), pl.Series([datetime.time(8 + k % 4) for k in K])):
        drawn = samples(column, tmp_path, pl)[2]
        assert drawn.dtype == column.dtype and set(drawn) == set(column)


@pytest.mark.parametrize("zone", ["CET", dateutil.tz.tzutc()], ids=["CET", "dateutil"])
def test_local_midnights(zone, tmp_path):
    assert not samples(DAYS.dt.tz_localize(zone), tmp_path)[2].dt.hour.any()


def test_other_ways_to_hold_a_value(tmp_path):
    assert set(samples(pd.arrays.SparseArray(K % 4 * 1.0, fill_value=0), tmp_path)[2]) == {0, 1, 2, 3}
    assert "2024-01-01 12:30" in set(samples(["2024-01-01", "2024-01-01 12:30"] * 100, tmp_path)[2])
    days = DAYS[:3].to_numpy("datetime64[ns]")
    assert (samples(DAYS, tmp_path)[0].sample(3, given={"value": days}).value == days).all()
    with pytest.raises(ValueError, match="does not draw"):
        samples((K % 100).astype(np.int8), tmp_path)[0].sample(1, given={"value": 130})
    vae, frame, _ = samples(K % 2 == 0, tmp_path)
    assert vae.embed(frame.assign(value=frame.value.astype(str).str.lower())).equal(vae.embed(frame))
    with pytest.raises(ValueError, match="'value' holds 'yes'"):
        vae.embed(frame.assign(value=np.where(frame.value, "yes", "no")))


def stays(n, seed):
    rng = np.random.default_rng(seed)
    start, price = (
        pd.Timestamp("2019-01-01") + pd.to_timedelta(rng.integers(1800, size=n), "D"),
        rng.integers(50, 900, n),
    )
    end = start + pd.to_timedelta(rng.integers(1, 15, n), "D")
    return pd.DataFrame({"end": end, "start": start, "loan": (price * rng.random(n) ** 0.3).round(), "price": price})


def test_orders_hold_in_every_verb():
    real, other = stays(500, 0), stays(500, 1)
    vae = VAE.from_data(real)
    fit(vae, real, epochs=10)
    assert "start is never above end" in str(vae.schema) and "loan is never above price" in str(vae.schema)
    holed = other.mask(np.random.default_rng(0).random(other.shape) < 0.4)
    given = vae.sample(100, given={"start": real.start.median().round("D"), "price": 100})
    for rows in (
        vae.sample(2000),
        vae.generate(500),
        vae.reconstruct(other),
        vae.impute(holed),
        given,
        *vae.impute(holed, draws=2),
    ):
        assert (rows.end - rows.start).dt.days.between(1, 14).all() and (rows.loan <= rows.price).all()
    assert (vae.sample(2000).eval("end - start")).dt.days.std() == pytest.approx(4, abs=0.7)


def test_exact_ties_hold_among_several_holes():
    vae = repeatably(VAE.from_data, people())
    repeatably(fit, vae, people(), epochs=15)
    holed = people(500, seed=1).assign(wage=np.nan, bonus=np.nan, zip=None)
    for rows in (vae.impute(holed), vae.impute(holed, draws=1)[0]):
        assert (rows.state.str[1] == rows.zip.str[3]).all()
        assert np.isclose(rows.total, rows.wage + rows.bonus).mean() > 0.995


@pytest.mark.cuda
def test_rules_on_a_gpu():
    real = pd.concat([stays(300, 0), people(300).reset_index(drop=True)], axis=1)
    real = real.assign(
        key=np.arange(300) // 3, age=np.arange(300) // 3 * 7 % 90, score=np.where(np.arange(300) % 9, real.hours, -999)
    )
    real.loc[0, "job"] = "astronaut"
    vae = VAE.from_data(real, types={"key": "id"})
    fit(vae, real, device="cuda")
    holed = real.assign(end=pd.NaT, zip=None, wage=np.nan, job=None)
    given = vae.sample(50, given={"price": 100, "total": 20.0}, where=lambda rows: rows.age > 20)
    for rows in (vae.sample(200), vae.generate(50), vae.impute(holed), *vae.impute(holed, draws=2), given):
        assert (rows.end - rows.start).dt.days.between(1, 14).all() and "astronaut" not in set(rows.job)
    assert audit(vae, real[:150], real[150:]).copies == (0, 0)


def test_an_exported_decoder_keeps_the_rules(tmp_path):
    real = stays(300, 0).assign(
        job=["astronaut"] + ["cook"] * 299, score=np.where(np.arange(300) % 3, -999, np.arange(300))
    )
    vae = VAE.from_data(real)
    fit(vae, real)
    z = vae.embed(real)
    (found,) = onnxruntime.InferenceSession(export.onnx(vae, tmp_path / "decoder.onnx")).run(None, {"input": z.numpy()})
    assert np.isclose(found, vae.schema.to_tensor(vae.decode(z)), rtol=1e-4).mean() > 0.99
