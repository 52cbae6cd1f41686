"""What the priors reach: conditional samples, clusters, flow matching and the best likelihood.

It needs scikit-learn, and `flow` needs timm. Fashion-MNIST is from github.com/zalandoresearch/fashion-mnist.
"""

import argparse
from functools import partial

import pyro
import torch
from common import header, seconds, spread
from frechet import Frechet
from sklearn.metrics import normalized_mutual_info_score
from sklearn.mixture import GaussianMixture
from sklearn.neural_network import MLPClassifier

from pyro_vae import VAE, datasets
from pyro_vae.registry import PRIORS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["conditional", "clusters", "flow", "best"])
parser.add_argument("--fashion", help="torchvision's data folder for Fashion-MNIST")
parser.add_argument("--seeds", type=int, default=3)
args = parser.parse_args()
train, test = datasets.mnist()


def trained(seed: int, data: object, epochs: int | None, **arguments: object) -> VAE:
    pyro.set_rng_seed(seed)
    vae = VAE(**arguments)
    vae.fit(data, epochs=epochs, progress=False)
    return vae


def conditional() -> None:
    judge = MLPClassifier((256,), early_stopping=True, n_iter_no_change=2, random_state=0)
    judge.fit(train.x.flatten(1), train.y)
    print(f"The classifier is right on {judge.score(test.x.flatten(1), test.y):.1%} of the test digits")
    asked = torch.arange(5000) % 10
    other = (test.y + 1 + torch.arange(len(test)) % 9) % 10
    for prior in [name for name in PRIORS if name != "recurrent"]:
        drawn, changed = [], []
        for seed in range(args.seeds):
            vae = trained(seed, train, 10, prior=prior, classes=10)
            drawn.append(judge.score(vae.generate(5000, asked).flatten(1), asked))
            changed.append(judge.score(vae.reconstruct(test, y=other).flatten(1), other))
        print(f"{prior}: it agrees with generate on {spread(drawn, 3)}, and reconstruct on {spread(changed, 3)}")


def clusters() -> None:
    ours, theirs = [], []
    for seed in range(args.seeds):
        vae = trained(seed, train, 15, prior=("mixture", {"components": 10}))
        refitted = GaussianMixture(10, random_state=seed).fit_predict(vae.embed(test).numpy())
        ours.append(normalized_mutual_info_score(test.y, vae.clusters(test).argmax(1)))
        theirs.append(normalized_mutual_info_score(test.y, refitted))
    print(f"NMI with the digits: clusters {spread(ours, 3)}, GaussianMixture {spread(theirs, 3)}")


def flow() -> None:
    clothes, held = datasets.fashion_mnist(args.fashion, binarize=None)
    distance = Frechet(held.x[:3000])
    for seed in range(args.seeds):
        vae = trained(seed, clothes, None, prior="maf", decoder="continuous_bernoulli")
        other = vae.with_prior("flow_matching")
        taken = other.fit(clothes, only="prior", progress=False).seconds[-1]
        best, maf, ours = map(distance, (vae.reconstruct(held.x[3000:6000]), vae.generate(3000), other.generate(3000)))
        print(
            f"reconstructions {best:.1f}, maf {maf:.1f}, flow_matching {ours:.1f}: {(maf - ours) / (maf - best):.0%} "
            f"of the gap closed in {taken:.0f} s; 64 samples take {seconds(partial(other.generate, 64)):.2f} s"
        )


def best() -> None:
    """The settings were chosen on the last 5,000 training digits."""
    for seed in range(args.seeds):
        vae = trained(seed, train, 50, prior=("maf", {"transforms": 6}), encoder="full")
        print(f"{vae.history.seconds[-1]:.0f} s", vae.evaluate(test, 1000), sep="\n")


header()
for part in args.parts:
    {"conditional": conditional, "clusters": clusters, "flow": flow, "best": best}[part]()
