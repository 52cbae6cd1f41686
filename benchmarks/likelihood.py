"""Test negative log-likelihoods on dynamically binarised MNIST and Fashion-MNIST, as the literature reports them.

The first 50,000 training images train, and the other 10,000 are there to choose settings. A run that was
stopped goes on, and a finished one is only evaluated again.
"""

import argparse

import pyro
from common import header
from torch.utils.data import Subset

from pyro_vae import VAE, datasets

DENSE = ("resmlp", {"blocks": 3, "dropout": 0.05})
RUNS = {  # data, net, epochs
    "mnist": (datasets.mnist, DENSE, 100),
    "fashion": (datasets.fashion_mnist, DENSE, 150),
    "mnist-conv": (datasets.mnist, ("conv", {"dropout": 0.05}), 80),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("runs", nargs="*", default=list(RUNS), help=", ".join(RUNS))
parser.add_argument("--root", help="torchvision's data folder")
parser.add_argument("--samples", type=int, default=5000)
parser.add_argument("--epochs", type=int)
args = parser.parse_args()

header()
for name in args.runs:
    read, net, epochs = RUNS[name]
    images, test = read(args.root, binarize="dynamic")
    train, val = Subset(images, range(50_000)), Subset(images, range(50_000, 60_000))
    epochs = args.epochs or epochs
    pyro.set_rng_seed(0)
    vae = VAE(prior="maf", net=net)
    history = vae.fit(train, val, epochs=epochs, run_dir=f"runs/{name}-{epochs}-epochs", resume=True)
    print(f"{name}: {epochs} epochs in {history.seconds[-1] / 60:.1f} minutes, val −ELBO {history.val_loss[-1]:.2f}")
    print(vae.evaluate(test, args.samples), end="\n\n", flush=True)
