"""Latents on a sphere: a prior and an encoder of your own, through the public contract alone.

The posterior is the power spherical distribution (De Cao and Aziz, 2020), which unlike the von Mises-Fisher needs
no rejection sampling. Declaring the `support` is what keeps `embed`, `interpolate` and the checks on the sphere.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import pyro
import torch
import torch.nn.functional as F
from pyro.distributions import constraints
from torch import Tensor, nn
from torch.distributions import Beta, Distribution

from pyro_vae import VAE, datasets, plot, register_encoder, register_prior, testing


class PowerSpherical(Distribution):
    """A density on the unit sphere in proportion to (1 + direction·z)^concentration. At zero it is uniform."""

    arg_constraints = {}  # noqa: RUF012
    support = constraints.sphere
    has_rsample = True

    def __init__(self, direction: Tensor, concentration: Tensor):
        super().__init__(direction.shape[:-1], direction.shape[-1:], validate_args=False)
        self.direction, self.concentration = direction, concentration
        self.b = (direction.shape[-1] - 1) / 2
        self.a = self.b + concentration

    @property
    def mean(self) -> Tensor:
        return self.direction * ((self.a - self.b) / (self.a + self.b))[..., None]

    def rsample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        # The angle to the direction comes from a Beta, and the way in which to turn from it is uniform.
        share = Beta(self.b, self.a).rsample(sample_shape).clamp(1e-6, 1 - 1e-6)[..., None]
        noise = torch.randn_like(share.expand(*share.shape[:-1], *self.event_shape))
        sideways = F.normalize(noise - (noise * self.direction).sum(-1, keepdim=True) * self.direction, dim=-1)
        return F.normalize((1 - 2 * share) * self.direction + 2 * (share * (1 - share)).sqrt() * sideways, dim=-1)

    def log_prob(self, z: Tensor) -> Tensor:
        log_area = 2 * self.b * math.log(2) + self.b * math.log(math.pi) + self.a.lgamma() - (self.a + self.b).lgamma()
        closeness = (1 - (z - self.direction).square().sum(-1) / 4).clamp(min=1e-7)  # (1 + direction·z) / 2
        return self.concentration * closeness.log() - log_area


@register_prior("sphere")
class UniformOnSphere(nn.Module):
    def __init__(self, latent: int):
        super().__init__()
        self.register_buffer("pole", torch.eye(latent)[0])

    def forward(self) -> Distribution:
        return PowerSpherical(self.pole, self.pole.new_zeros(()))


@register_encoder("sphere")
class SphericalEncoder(nn.Module):
    def __init__(self, shape: tuple[int, ...], latent: int, net: Callable):
        super().__init__()
        self.net = net(shape, (latent + 1,))

    def forward(self, x: Tensor) -> Distribution:
        outputs = self.net(x)
        return PowerSpherical(F.normalize(outputs[..., 1:], dim=-1), (8 * (outputs[..., 0] / 8 + 0.3).tanh()).exp())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--latent", type=int, default=9, help="the sphere has one dimension fewer")
    parser.add_argument("--out", type=Path, default=Path("runs/sphere"))
    args = parser.parse_args()

    testing.check_prior("sphere", latent=3)
    testing.check_encoder("sphere", latent=3)

    pyro.set_rng_seed(0)
    train, test = datasets.mnist()
    vae = VAE("sphere", "sphere", latent=args.latent)
    folder = vae.fit(train, epochs=args.epochs, run_dir=args.out).run_dir
    print(vae.evaluate(test, samples=10))
    print("The lengths of some embeddings:", vae.embed(test.x[:3]).norm(dim=1).tolist())
    print("Along a great circle:", plot.interpolation(vae, test.x[0], test.x[1]).save(folder / "walk.png"))
