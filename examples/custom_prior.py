"""Add a prior of your own: register it, check it, and use it like a built-in one."""

import argparse
from pathlib import Path

import pyro
import torch
from torch import nn
from torch.distributions import Distribution, Independent, StudentT

from pyro_vae import VAE, datasets, plot, register_prior, testing


@register_prior("student")
class StudentPrior(nn.Module):
    """Heavy-tailed latents, each with a learned scale."""

    capturable = True  # optional: no Python state and no branch on values, so fit may replay its step

    def __init__(self, latent: int, df: float = 4.0):
        super().__init__()
        self.df = df
        self.log_scale = nn.Parameter(torch.zeros(latent))

    def forward(self) -> Distribution:
        return Independent(StudentT(self.df, 0.0, self.log_scale.exp()), 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("runs/student"))
    args = parser.parse_args()

    testing.check_prior("student")

    pyro.set_rng_seed(0)
    train, test = datasets.mnist()
    vae = VAE(prior=("student", {"df": 6.0}))
    folder = vae.fit(train, epochs=args.epochs, run_dir=args.out).run_dir

    vae = VAE.load(folder / "model.safetensors")  # the file names the prior and its options
    print(vae.evaluate(test, samples=10))
    print("The latent space:", plot.latent(vae, test).save(folder / "latent.png"))
