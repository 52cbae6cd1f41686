"""A VAE with two levels of latents, as a subclass. Every verb follows its `model` and `guide`."""

import argparse

import pyro
import pyro.distributions as dist
from torch import Tensor

from pyro_vae import VAE, datasets, nets, plot
from pyro_vae.distributions import bound


def normal(outputs: Tensor) -> dist.Distribution:
    """A diagonal Gaussian from a network's outputs: half are means, and half log-scales."""
    loc, log_scale = outputs.chunk(2, -1)
    return dist.Normal(loc, bound(log_scale, 6).exp()).to_event(1)


class TwoLevelVAE(VAE):
    """p(top) p(z|top) p(x|z), with the posterior q(z|x) q(top|z)."""

    capturable = True  # optional: no Python state and no branch on values, so fit may replay its step

    def __init__(self, width: int = 128, **options):
        super().__init__(**options)
        self.down = nets.ResMLP((self.latent,), (2 * self.latent,), width, blocks=1)
        self.up = nets.ResMLP((self.latent,), (2 * self.latent,), width, blocks=1)

    def model(self, x=None, y=None, *, n=1):
        x, y, n = self.prepare(x, y, n)
        with pyro.plate("batch", n):
            top = pyro.sample("top", self.run_prior(y))
            z = pyro.sample("z", normal(self.down(top)))
            return pyro.sample("x", self.run_decoder(z, y), obs=x)

    def guide(self, x, y=None):
        x, y, n = self.prepare(x, y)
        with pyro.plate("batch", n):
            z = pyro.sample("z", self.run_encoder(x, y))
            pyro.sample("top", normal(self.up(z)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    pyro.set_rng_seed(0)
    train, test = datasets.mnist()
    folder = TwoLevelVAE().fit(train, epochs=args.epochs, run_dir="runs/hierarchy").run_dir

    vae = TwoLevelVAE.load(folder / "model.safetensors")
    print(vae.evaluate(test, samples=10))
    print("Samples:", plot.grid(vae.generate(64)).save(folder / "samples.png"))
