"""No person in a table comes back in its samples."""

import uuid

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import fit, repeatably
from sample_data import people

from pyro_vae import VAE


def customers(n, seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "customer": np.arange(n) + 1000 * seed,
            "email": [f"p{seed}.{k}@example.org" for k in range(n)],
            "born": pd.Timestamp("1950-01-01") + pd.to_timedelta(rng.integers(18_000, size=n), "D"),
            "salary": rng.integers(200, 900, n) * 100,
            "diagnosis": rng.choice(list("ABCD"), n),
        }
    )


def orders(n=1500):
    rng = np.random.default_rng(0)
    rows = customers(150, 1).iloc[rng.integers(150, size=n)].reset_index(drop=True)
    return rows.assign(amount=(rows.salary / 1000 * rng.lognormal(0, 0.2, n)).round(2))


@pytest.mark.parametrize(
    ("dropped", "types", "named"),
    [
        ([], {}, "customer|email"),
        (["customer"], {}, "email"),
        ([], {"customer": "id"}, "email"),
        (["customer", "email"], {}, "born|salary"),
        (["customer", "email", "diagnosis"], {}, "born|salary"),
        (["email", "born", "salary", "diagnosis"], {}, "customer"),
    ],
)
def test_a_key_is_named_with_its_cure(dropped, types, named):
    with pytest.raises(ValueError, match=f"column '({named})'.*'id'"):
        VAE.from_data(orders().drop(columns=dropped), types=types)


def test_what_follows_from_a_number_is_no_person():
    age = np.random.default_rng(0).integers(18, 80, 500)
    VAE.from_data(pd.DataFrame({"age": age, "square": age**2, "log": np.log(age), "old": age > 60}))
    VAE.from_data(people(20_000)[["total", "wage"]])
    VAE.from_data(orders(), types={"customer": "category"})


def test_an_ignored_key_still_tells_whose_rows_they_are():
    vae = VAE.from_data(orders(), types={"customer": "ignore", "email": "ignore"})
    assert [column.name for column in vae.schema.layout.columns if column.personal] == ["born", "salary", "diagnosis"]


def test_ids_are_fresh_and_nobody_is_copied():
    real = orders()
    vae = repeatably(VAE.from_data, real, types={"customer": "id", "email": "id"})
    repeatably(vae.fit, real, progress=False)
    drawn = repeatably(vae.sample, 5000)
    assert drawn.dtypes.equals(real.dtypes) and drawn.customer.is_unique and drawn.email.is_unique
    assert not drawn.customer.isin(real.customer).any() and not drawn.email.isin(real.email).any()
    assert drawn.amount.corr(drawn.salary) == pytest.approx(real.amount.corr(real.salary), abs=0.1)

    copies = [len(drawn.merge(customers(150, seed), on=["born", "salary"])) for seed in (1, 2)]
    assert copies[0] <= copies[1] + 1
    assert vae.impute(real.assign(amount=np.nan)).email.equals(real.email)


@pytest.mark.parametrize("key", [np.arange(100, dtype=np.int8), [uuid.uuid4() for _ in range(100)]])
def test_fresh_ids_keep_their_kind(key):
    frame = pd.DataFrame({"key": key, "size": np.arange(100) % 7})
    drawn = VAE.from_data(frame, types={"key": "id"}).sample(300).key
    assert (
        drawn.is_unique and not drawn.isin(frame.key).any() and type(drawn.tolist()[0]) is type(frame.key.tolist()[0])
    )


@pytest.mark.parametrize("common", [3, 30])
def test_rare_levels_and_extremes_are_not_drawn(common, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"job": [f"j{k % common}" for k in range(300)], "pay": rng.integers(20, 90, 300)})
    frame.loc[[0, 1], "job"], frame.loc[2, "pay"] = "astronaut", 250
    vae = VAE.from_data(frame)
    fit(vae, frame)
    vae = VAE.load(vae.save(tmp_path / "model"))
    for rows in (vae.sample(20_000), *vae.impute(frame.assign(job=None), draws=20), vae.reconstruct(frame)):
        assert "astronaut" not in set(rows.job)
    assert vae.sample(20_000).pay.max() < 90 and vae.log_prob(frame[:3], 2).min() > -40
    with pytest.raises(ValueError, match="too few rows"):
        vae.sample(1, given={"job": "astronaut"})


@pytest.mark.parametrize("library", ["pandas", "enum", "categorical"])
def test_unused_levels_stay_out_of_the_file(library, tmp_path):
    towns = ["Oslo", "Bern", "Secretville"]
    if library == "pandas":
        frame = pd.DataFrame({"town": pd.Categorical(towns * 9), "size": np.arange(27) % 5}).query(
            "town != 'Secretville'"
        )
    else:
        town = pl.Series(towns * 9, dtype=pl.Enum(towns) if library == "enum" else pl.Categorical)
        frame = pl.DataFrame({"town": town, "size": np.arange(27) % 5}).filter(pl.col("town") != "Secretville")
    vae = VAE.from_data(frame)
    written = vae.save(tmp_path / "model").read_bytes()
    assert b"Secretville" not in written and b"Secretville".hex().encode() not in written
    assert set(vae.sample(50)["town"]) == {"Oslo", "Bern"} and vae.impute(frame)["town"].dtype == frame["town"].dtype
