"""Train each prior on MNIST with the same budget, and compare them on the test set.

To enter a prior of your own, name the file that registers it: --module examples/custom_prior.py
"""

import argparse
import runpy
from pathlib import Path

from pyro_vae import compare, datasets
from pyro_vae.registry import PRIORS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--priors", nargs="+", help="by default every registered one but recurrent, which needs sequences")
parser.add_argument("--module", action="append", default=[], help="a Python file that registers priors")
parser.add_argument("--seeds", type=int, default=3, help="how many runs of each prior")
parser.add_argument("--epochs", type=int, help="by default the library's budget")
parser.add_argument("--samples", type=int, default=200, help="draws for each log-likelihood")
parser.add_argument("--run-dir", help="a folder for the runs, from which a second call resumes")
parser.add_argument("--figure", type=Path, default=Path("runs/priors.png"))
args = parser.parse_args()

for module in args.module:
    runpy.run_path(module)
priors = args.priors or [prior for prior in PRIORS if prior != "recurrent"]
variants = {prior: {"prior": prior} for prior in priors}
train, test = datasets.mnist()
result = compare(
    variants, train, test, seeds=args.seeds, samples=args.samples, epochs=args.epochs, run_dir=args.run_dir
)
print(result, f"\nThe figure, with a dot for each seed, is in {result.plot().save(args.figure)}", sep="\n")
