"""Test negative log-likelihoods on dynamically binarised MNIST and Fashion-MNIST, as the literature reports them.

The first 50,000 training images train, and the other 10,000 are there to choose settings. A run that was
stopped goes on, and a finished one is only evaluated again.
"""

import argparse

import pyro
import torch
from common import header
from torch.utils.data import Subset

from pyro_vae import VAE, datasets

RUNS = {  # data, encoder, net, epochs
    "mnist": (datasets.mnist, "full", ("resmlp", {"blocks": 3, "dropout": 0.05}), 190),
    "fashion": (datasets.fashion_mnist, "diagonal", ("resmlp", {"blocks": 3}), 200),
    "mnist-conv": (datasets.mnist, "full", ("conv", {"channels": 32, "blocks": 2, "dropout": 0.1}), 200),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("runs", nargs="*", default=["mnist", "fashion"], help="mnist, fashion and, for a GPU, mnist-conv")
parser.add_argument("--root", help="torchvision's data folder")
parser.add_argument("--samples", type=int, default=5000)
parser.add_argument("--epochs", type=int)
parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
args = parser.parse_args()

header(device=args.device)
for name in args.runs:
    read, encoder, net, epochs = RUNS[name]
    images, test = read(args.root, binarize="dynamic")
    train, val = Subset(images, range(50_000)), Subset(images, range(50_000, 60_000))
    epochs = args.epochs or epochs
    pyro.set_rng_seed(0)
    vae = VAE("maf", encoder, net=net)
    history = vae.fit(
        train, val, epochs=epochs, device=args.device, run_dir=f"runs/{name}-{epochs}-epochs", resume=True
    )
    print(f"{name}: {epochs} epochs in {history.seconds[-1] / 60:.1f} minutes, val -ELBO {history.val_loss[-1]:.2f}")
    print(vae.evaluate(test, args.samples), end="\n\n", flush=True)
