"""Train each prior on MNIST with the same budget, and compare them on the test set.

To enter a prior of your own, name the file that registers it: --module examples/custom_prior.py
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
import pyro
from matplotlib.figure import Figure

from pyro_vae import VAE, datasets
from pyro_vae.registry import PRIORS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--priors", nargs="+", help="by default every registered one")
parser.add_argument("--module", action="append", default=[], help="a Python file that registers priors")
parser.add_argument("--seeds", type=int, default=3, help="how many runs of each prior")
parser.add_argument("--epochs", type=int, help="by default the library's budget")
parser.add_argument("--samples", type=int, default=200, help="draws for each log-likelihood")
parser.add_argument("--figure", type=Path, default=Path("runs/priors.png"))
args = parser.parse_args()

for module in args.module:
    runpy.run_path(module)
priors = args.priors or list(PRIORS)
if unknown := set(priors) - set(PRIORS):
    parser.error(f"unknown priors {sorted(unknown)}: choose from {', '.join(PRIORS)}")
train, test = datasets.mnist()


def measure(prior: str, seed: int) -> list[float]:
    pyro.set_rng_seed(seed)
    vae = VAE(prior=prior)
    history = vae.fit(train, epochs=args.epochs)
    report = vae.evaluate(test, samples=args.samples)
    return [-report.elbo, -report.log_likelihood, report.active_units, history.seconds[-1]]


def cell(runs: np.ndarray, digits: int) -> str:
    """The mean over the seeds, and their standard deviation."""
    return f"{runs.mean():.{digits}f}" + (f" ± {runs.std(ddof=1):.{digits}f}" if len(runs) > 1 else "")


headings = {"-ELBO": 2, "negative log-likelihood": 2, "active units": 1, "seconds": 0}
results = np.array([[measure(prior, seed) for seed in range(args.seeds)] for prior in priors])

print("| prior |", " | ".join(headings), "|\n" + "|---" * 5 + "|")
for prior, runs in zip(priors, results, strict=True):
    print(f"| `{prior}` |", " | ".join(map(cell, runs.T, headings.values())), "|")

figure = Figure((10, 1 + 0.4 * len(priors)), layout="constrained")
for k, (axes, heading) in enumerate(zip(figure.subplots(1, 4, sharey=True), headings, strict=True)):
    axes.plot(results[..., k], priors, "o", color="C0", alpha=0.7)
    axes.set(xlabel=heading, ylim=(len(priors) - 0.5, -0.5))
    axes.grid(axis="y", alpha=0.3)
args.figure.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(args.figure, dpi=110)
print(f"\nThe figure, with a dot for each seed, is in {args.figure}")
