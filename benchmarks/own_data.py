"""Default settings on tables, missing cells, counts, labels and batch effects, beside simple baselines."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import pyro
import torch
from common import header
from scipy import io, optimize, stats
from sklearn import datasets as bundled
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import KNNImputer
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.neural_network import MLPClassifier
from statsmodels import datasets as more

from pyro_vae import VAE, datasets

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["tables", "imputation", "counts", "labels", "batches"])
parser.add_argument("--counts", type=Path, help="a Cell Ranger matrix.mtx.gz, genes by cells")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
split = lambda *arrays: train_test_split(*arrays, test_size=0.2, random_state=args.seed)  # noqa: E731


def trained(data: object, **model: object) -> VAE:
    pyro.set_rng_seed(args.seed)
    vae = VAE(**model)
    vae.fit(data, progress=False)
    return vae


def tables() -> None:
    found = {
        "breast cancer*": bundled.load_breast_cancer().data,
        "wine*": bundled.load_wine().data,
        "diabetes*": bundled.load_diabetes(scaled=False).data,
        "iris": bundled.load_iris().data,
        **{
            name: getattr(more, name).load_pandas().data.to_numpy(float)
            for name in ("anes96", "fair", "randhie", "modechoice", "engel")
        },
    }
    print(
        "| table (* used to choose the defaults) | size | Gaussian | pyro_vae | gain | seconds |\n" + "|---" * 6 + "|"
    )
    for name, x in found.items():
        train, test = split(x)
        mean, scale = train.mean(0), train.std(0)
        gaussian = (
            stats.multivariate_normal(cov=np.corrcoef(train.T)).logpdf((test - mean) / scale) - np.log(scale).sum()
        )
        vae = trained(train, decoder="gaussian", shape=x.shape[1:])
        ours = vae.log_prob(test, 1000).numpy()
        gain = f"{(ours - gaussian).mean():+.2f} ± {stats.sem(ours - gaussian):.2f}"
        size = "{:,} × {}".format(*x.shape)
        print(
            f"| {name} | {size} | {gaussian.mean():.2f} | {ours.mean():.2f} | {gain} | {vae.history.seconds[-1]:.0f} |",
            flush=True,
        )


def imputation() -> None:
    x = bundled.load_breast_cancer().data
    holed = np.where(np.random.default_rng(args.seed).random(x.shape) < 0.2, np.nan, x)
    train, test, _, truth = split(holed, x)
    scale = np.nanstd(train, 0)
    filled = {
        "KNNImputer": KNNImputer().fit(train / scale).transform(test / scale) * scale,
        "pyro_vae": trained(train, decoder="gaussian", shape=(30,), missing=True).impute(test).numpy(),
    }
    for name, values in filled.items():
        print(f"Imputation, {name}: RMSE {np.sqrt(np.mean(((values - truth) / scale)[np.isnan(test)] ** 2)):.2f}")


def counts() -> None:
    if args.counts is None:
        return print("Counts: skipped, since --counts names no matrix")
    with gzip.open(args.counts) as file:
        train, test = split(io.mmread(file).T.tocsr())

    def independent(seen: np.ndarray, held: np.ndarray) -> float:
        mean = (seen.sum() + 0.5) / (len(seen) + 1)
        score = lambda log_r, x: stats.nbinom.logpmf(x, np.exp(log_r), 1 / (1 + mean / np.exp(log_r))).mean()  # noqa: E731
        return score(optimize.minimize_scalar(lambda log_r: -score(log_r, seen), bounds=(-6, 10)).x, held)

    total = sum(map(independent, train.T.toarray(), test.T.toarray(), strict=True))
    print(f"Counts, independent negative binomials: {total:.2f}")
    for decoder in ("negative_binomial", "poisson"):
        vae = trained(train, decoder=decoder, shape=train.shape[1:])
        print(f"Counts, {decoder}: {vae.evaluate(test, 1000).log_likelihood:.2f} after {vae.history.seconds[-1]:.0f} s")


def labels() -> None:
    train, test = datasets.mnist()
    judge = MLPClassifier((128,), early_stopping=True, n_iter_no_change=2, random_state=0).fit(
        train.x.flatten(1), train.y
    )
    wanted = torch.arange(2000) % 10
    agreed = judge.score(trained(train, classes=10).sample(2000, wanted).flatten(1), wanted)
    print(f"Labels: {agreed:.1%} of samples, and {judge.score(test.x.flatten(1), test.y):.1%} of test digits, agree")


def batches() -> None:
    x, random = bundled.load_breast_cancer().data, np.random.default_rng(args.seed)
    batch = random.integers(2, size=len(x))
    x = x + batch[:, None] * x.std(0) * random.normal(size=30)
    for classes in (0, 2):
        z = trained((x, batch), decoder="gaussian", shape=(30,), classes=classes).embed((x, batch)).numpy()
        accuracy = cross_val_score(HistGradientBoostingClassifier(), z, batch).mean()
        print(f"Batches, classes={classes}: told apart from the embedding in {accuracy:.0%} of rows")


header("scikit-learn")
for part in args.parts:
    {"tables": tables, "imputation": imputation, "counts": counts, "labels": labels, "batches": batches}[part]()
