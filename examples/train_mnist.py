"""Train a VAE on MNIST, report on the test set, and keep pictures of every epoch."""

import argparse
from functools import partial

import pyro
import torch

from pyro_vae import VAE, datasets, export

# A recipe is the arguments of VAE(...) and of fit(...). Without one, the library's defaults do the work.
PLAIN = {"optimizer": partial(torch.optim.Adam, lr=1e-3, fused=True), "precision": "float32"}
RECIPES = {
    None: ({"prior": "maf"}, {}),
    # Pyro's tutorial "Variational Autoencoder with a Normalizing Flow prior"
    "flow-prior": (
        {
            "prior": ("maf", {"transforms": 3, "hidden_features": (256, 256)}),
            "latent": 16,
            "net": ("mlp", {"hidden": (1024, 1024)}),
        },
        {"epochs": 96, "batch_size": 256, **PLAIN},
    ),
    # The blog post "PyTorch Variational Autoencoder" (June 2024)
    "manifold": (
        {"prior": "normal", "encoder": "full", "latent": 2, "net": ("mlp", {"hidden": (1024,)})},
        {"epochs": 30, "batch_size": 128, **PLAIN},
    ),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--recipe", choices=["flow-prior", "manifold"], help="a reference set-up; flags override it")
parser.add_argument("--prior", help="normal, maf (the default), nsf, mixture, vamp or flow_matching")
parser.add_argument("--encoder", help="diagonal (the default), full or iaf")
parser.add_argument("--latent", type=int, help="the size of z")
parser.add_argument("--epochs", type=int)
parser.add_argument("--run-dir", help="by default runs/mnist, or runs/RECIPE")
parser.add_argument("--device", help="by default CUDA, if there is one")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--resume", action="store_true", help="go on with a run that was stopped")
args = parser.parse_args()

model, training = RECIPES[args.recipe]
model |= {key: value for key in ("prior", "encoder", "latent") if (value := vars(args)[key]) is not None}
if args.epochs is not None:
    training["epochs"] = args.epochs

pyro.set_rng_seed(args.seed)
train, test = datasets.mnist()
vae = VAE(**model)

# The test set is only watched: without `patience`, `val` has no say in the weights.
run_dir = args.run_dir or f"runs/{args.recipe or 'mnist'}"
history = vae.fit(train, val=test, device=args.device, run_dir=run_dir, resume=args.resume, **training)

if history.run_dir:  # under torchrun, only the first process has one
    print(vae, history, vae.evaluate(test), sep="\n\n")
    print(f"\nThe pictures and the model are in {history.run_dir}")
    if args.recipe == "manifold":
        print("For other runtimes:", export.onnx(vae, history.run_dir / "decoder.onnx"))
        print("Open in a browser:", export.explorer(vae, history.run_dir / "explorer.html", test))
