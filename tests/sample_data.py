"""Data and models that the tests of several folders share."""

import runpy
from decimal import Decimal

import anndata
import numpy as np
import pandas as pd
import scipy.sparse
import torch
import torch.nn.functional as F
from helpers import ROOT, SMALL, rows

BATCHES = ["ctrl", "stim"]


def cells(count=600, genes=60, spread=0.7, seed=0):
    """Three kinds of cell at many depths. In `stim` the first five genes are eight times as common."""
    rng = np.random.default_rng(seed)
    kind, stim = rng.integers(3, size=count), rng.integers(2, size=count)
    shares = np.exp(np.random.default_rng(0).normal(size=(3, genes)))[kind]
    shares[:, :5] *= 8.0 ** stim[:, None]
    means = shares / shares.sum(1, keepdims=True) * rng.lognormal(6, spread, (count, 1))
    x = rng.poisson(means * rng.gamma(10, 0.1, means.shape)).astype(np.float32)
    obs = pd.DataFrame({"kind": kind, "batch": pd.Categorical.from_codes(stim, BATCHES)}, map(str, range(count)))
    return anndata.AnnData(scipy.sparse.csr_matrix(x), obs, pd.DataFrame(index=[f"g{k}" for k in range(genes)]))


LIGHT = {"net": ("conv", {"width": 8, "blocks": 1}), "prior": ("pyramid", SMALL["pyramid"])}


def photos(n=12, size=(16, 20), channels=3):
    """Smooth images, channels last."""
    coarse = torch.rand(n, channels, 3, 3, generator=torch.Generator().manual_seed(n))
    return (F.interpolate(coarse, size, mode="bicubic").clamp(0, 1) * 255).byte().permute(0, 2, 3, 1).numpy()


def people(n=2000, seed=0):
    rng = np.random.default_rng(seed)
    job = rng.choice(["clerk", "cook", "pilot", "poet"], n, p=[0.5, 0.3, 0.19, 0.01])
    level = pd.Series(job).map({"clerk": 0, "cook": 1, "pilot": 2, "poet": 3}).to_numpy()
    zip_code, wage = rng.integers(40, size=n), np.exp(3 + level + rng.normal(size=n) / 4).round(2)
    bonus = np.where(rng.random(n) < 0.82, 0, rng.gamma(2, 900, n).round())
    return pd.DataFrame(
        {
            "total": (wage + bonus).round(2),
            "state": [f"s{code // 10}" for code in zip_code],
            "job": job,
            "zip": [f"0{code:04}" for code in zip_code],
            "wage": wage,
            "bonus": bonus.astype(int),
            "hours": (30 + 8 * level + 5 * rng.normal(size=n)).round().clip(None, 45),
            "height": np.where(rng.random(n) < 0.3, np.nan, 170 + 5 * level + 3 * rng.normal(size=n)),
        },
        index=np.arange(n)[::-1] + 100,
    )


def every_kind(n=60):
    rng, k = np.random.default_rng(0), np.arange(n)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(365, size=n), "D")
    return pd.DataFrame(
        {
            "real": rng.normal(size=n),
            "single": rng.normal(size=n).round(1).astype("float32"),
            "small": rng.integers(9, size=n).astype("uint8"),
            "nullable": pd.array(np.where(k % 7, k % 5, None), "Int64"),
            "flag": k % 2 == 0,
            "maybe": pd.array(np.where(k % 5, k % 3 == 0, None), "boolean"),
            "text": np.where(k % 9, np.array(["a", "é $x$", "<b>"])[k % 3], None),
            "grade": pd.Categorical(np.array(["low", "high"])[k % 4 // 3], ["low", "mid", "high"], ordered=True),
            "day": days.tz_localize("Europe/Paris"),
            "moment": (days + pd.to_timedelta(rng.integers(86400, size=n), "s")).where(k % 11 > 0),
            "wait": pd.to_timedelta(rng.integers(99, size=n), "min"),
            "date": days.date,
            "price": [Decimal(int(v)) / 100 + Decimal("0.00") for v in rng.integers(999, size=n)],
            "iso": days.strftime("%Y-%m-%d"),
            "constant": 7.5,
            "empty": np.nan,
        }
    )


TwoLevelVAE = runpy.run_path(str(ROOT / "examples" / "hierarchy.py"))["TwoLevelVAE"]


LABELLED = (rows(), torch.arange(40) % 2)


def waves(count=40, seed=0):
    """Series of 8 to 19 steps, with a real channel in large units, a flag and a count."""
    rng, rows = np.random.default_rng(seed), []
    for steps in rng.integers(8, 20, count):
        wave = np.sin(np.arange(steps) / 2 + rng.uniform(0, 7))
        real = 5000 + 1000 * wave + 50 * rng.normal(size=steps)
        rows.append(np.stack([real, wave > 0, rng.poisson(np.exp(1 + wave))], 1))
    return rows


def spellings(count=40, seed=0):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(["ba", "né", "k"], rng.integers(1, 5))) for _ in range(count)]


#: For rows with steps: the data, and small parts.
STEPS = {
    "series": (
        waves(),
        {
            "prior": ("recurrent", {"width": 8, "transforms": 1, "lags": 3}),
            "decoder": ("series", {"width": 8}),
            "net": ("steps", {"width": 8}),
        },
    ),
    "tokens": (
        spellings(),
        {"prior": "normal", "decoder": ("tokens", {"width": 8}), "net": ("steps", {"width": 8}), "latent": 2},
    ),
}
