"""The two-level VAE of examples/hierarchy.py against one level with a normal prior, on MNIST at equal time."""

import argparse
import math
import runpy
from pathlib import Path

import pyro
from common import header, spread

from pyro_vae import VAE, datasets

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10, help="of the two-level model; the other gets more")
parser.add_argument("--seeds", type=int, default=3)
args = parser.parse_args()

TwoLevelVAE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "hierarchy.py"))["TwoLevelVAE"]
train, test = datasets.mnist()


def measure(make: type[VAE], epochs: int, seed: int) -> list[float]:
    pyro.set_rng_seed(seed)
    vae = make()
    seconds = vae.fit(train, epochs=epochs, progress=False).seconds[-1]
    report = vae.evaluate(test, samples=20)
    return [epochs, seconds, -report.elbo, -report.log_likelihood]


header()
first, second = VAE().fit(train, epochs=2, progress=False).seconds  # this also pays for the lazy imports
two = [measure(TwoLevelVAE, args.epochs, seed) for seed in range(args.seeds)]
one = [measure(VAE, math.ceil(run[1] / (second - first)), seed) for seed, run in enumerate(two)]
print("| model | epochs | seconds | test -ELBO | test NLL, 20 draws |\n" + "|---" * 5 + "|")
for name, runs in {"two levels": two, "one level": one}.items():
    print(f"| {name} |", " | ".join(spread(list(column)) for column in zip(*runs, strict=True)), "|")
