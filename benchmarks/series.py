"""The figures for series in docs/results.md.

    python benchmarks/series.py --chorales chorales.json.gz --ett ETTh1.csv.gz --vowels FOLDER

The chorales are the split of Boulanger-Lewandowski and others (2012), from github.com/czhuang/JSB-Chorales-dataset.
ETTh1 is from Zhou and others (2021). The defaults were chosen on the validation parts of those two. FOLDER has the two
`.ts` files of JapaneseVowels (Kudo, Toyama and Shimbo, 1999), which come with sktime. Nothing was chosen on it.
"""

import argparse
import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import torch
from common import header, seconds
from sklearn.covariance import ShrunkCovariance
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pyro_vae import VAE

WINDOW, GAPS = 96, {"middle": slice(36, 60), "end": slice(72, 96)}
MONTH = 30 * 24


def trained(data, **arguments):
    pyro.set_rng_seed(options.seed)
    vae = VAE.from_data(data, **arguments)
    print(f"fit: {seconds(lambda: vae.fit(data, progress=False)):.0f} s, {len(vae.history)} epochs")
    return vae


def chorales(path):
    def roll(piece):
        return np.array([np.isin(np.arange(21, 109), notes) for notes in piece])

    parts = {name: list(map(roll, pieces)) for name, pieces in json.loads(gzip.decompress(path.read_bytes())).items()}
    vae = trained(parts["train"])
    for name in ("valid", "test"):
        report, steps = vae.evaluate(parts[name], 20), np.mean(list(map(len, parts[name])))
        print(f"chorales, {name}: -ELBO {-report.elbo / steps:.2f} for each step, of which KL {report.kl / steps:.2f}")


def windows(x, stride):
    return torch.tensor(x).unfold(0, WINDOW, stride).mT.numpy()


def gaussian_fill(train, shrinkage, x, gap):
    """The mean of the gap under a normal over whole windows."""
    fitted, holes = (
        ShrunkCovariance(shrinkage=shrinkage).fit(train.reshape(len(train), -1)),
        np.zeros(x.shape[1:], bool),
    )
    holes[gap] = True
    mean, covariance, holes = fitted.location_, fitted.covariance_, holes.ravel()
    gain = np.linalg.solve(covariance[~holes][:, ~holes], covariance[~holes][:, holes])
    return (mean[holes] + (x.reshape(len(x), -1)[:, ~holes] - mean[~holes]) @ gain).reshape(x[:, gap].shape)


def ett(path):
    """Errors are in units of each channel's spread in training. The validation months choose the shrinkage."""
    frame = pd.read_csv(path)
    vae, values = trained(frame[: 12 * MONTH], window=WINDOW), frame.drop(columns="date").to_numpy()
    centre, spread = values[: 12 * MONTH].mean(0), values[: 12 * MONTH].std(0)
    scaled = np.split((values - centre) / spread, [12 * MONTH, 16 * MONTH, 20 * MONTH])
    train, val, test = windows(scaled[0], 1), windows(scaled[1], 7), windows(scaled[2], 7)
    for name, gap in GAPS.items():
        holed, truth = test.copy(), test[:, gap]
        holed[:, gap] = np.nan
        errors = {k: np.mean((gaussian_fill(train, k, val, gap) - val[:, gap]) ** 2) for k in (0.01, 0.03, 0.1, 0.3)}
        fills = {
            "pyro_vae": (vae.impute(holed * spread + centre).numpy()[:, gap] - centre) / spread,
            "linear interpolation": np.stack([pd.DataFrame(row).interpolate() for row in holed])[:, gap],
            "normal": gaussian_fill(train, min(errors, key=errors.get), test, gap),
        }
        draws = (np.stack(vae.impute(holed * spread + centre, draws=39))[:, :, gap] - centre) / spread
        low, high = np.sort(draws, 0)[[1, -2]]  # a 40th draw would lie between them nine times in ten
        cells = [f"{method} {np.mean((fill - truth) ** 2):.3f}" for method, fill in fills.items()]
        print(f"ETTh1, {name}:", *cells, f"covered {np.mean((low <= truth) & (truth <= high)):.1%}", sep=", ")


def vowels(folder):
    """Principal components get the rows stretched to one length. The odd rows are test rows, played backwards."""

    def read(part):
        lines = (folder / f"JapaneseVowels_{part}.ts").read_text().partition("@data")[2].split()
        fields = [line.split(":") for line in lines]
        return [np.array([channel.split(",") for channel in row[:-1]], float).T for row in fields], [
            row[-1] for row in fields
        ]

    def stretched(rows):
        grids = [(np.linspace(0, len(row) - 1, 16), np.arange(len(row))) for row in rows]
        return np.array(
            [[np.interp(*grid, channel) for channel in row.T] for grid, row in zip(grids, rows, strict=True)]
        ).reshape(len(rows), -1)

    (train, labels), (test, truth) = read("TRAIN"), read("TEST")
    vae, pca = trained(train), PCA(36).fit(stretched(train))
    methods = {
        "pyro_vae": (lambda rows: vae.embed(rows, short=True), vae.anomaly),
        "principal components": (
            lambda rows: pca.transform(stretched(rows)),
            lambda rows: -pca.score_samples(stretched(rows)),
        ),
    }
    for name, (embed, oddness) in methods.items():
        judge = make_pipeline(StandardScaler(), LogisticRegression()).fit(embed(train), labels)
        area = roc_auc_score(np.arange(2 * len(test)) >= len(test), oddness(test + [row[::-1] for row in test]))
        print(f"vowels, {name}: speakers {judge.score(embed(test), truth):.1%}, AUC for odd rows {area:.3f}")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
for task in (chorales, ett, vowels):
    parser.add_argument(f"--{task.__name__}", type=Path)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
header()
for task in (vowels, ett, chorales):
    if path := getattr(options, task.__name__):
        task(path)
