"""The other ways to train or evaluate a VAE. Each trainer returns a function that runs an epoch on x's device."""

from collections.abc import Callable
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpyro
import optax
import pyro
import torch
import torch.nn.functional as F
import zuko
from numpyro import distributions as nd
from pyro.contrib.zuko import ZukoToPyro
from pythae import models
from pythae.models.base.base_utils import ModelOutput
from pythae.models.nn import BaseDecoder, BaseEncoder
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.datasets import MNIST, VisionDataset
from torchvision.transforms.functional import to_tensor

Epoch = Callable[[], object]


def network(*widths: int) -> nn.Sequential:
    return nn.Sequential(*[layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())][:-1])


def coders(hidden: tuple[int, ...], latent: int) -> tuple[nn.Module, nn.Module]:
    return network(784, *hidden, 2 * latent), network(latent, *hidden, 784)


class Digits(MNIST):
    """torchvision's MNIST over given images, so that nothing is downloaded. Items are read by its own code."""

    def __init__(self, x: Tensor):
        VisionDataset.__init__(self, transform=to_tensor)
        self.data, self.targets = (255 * x[:, 0]).byte().cpu(), torch.zeros(len(x), dtype=torch.long)


def yardstick(x: Tensor, hidden: tuple[int, ...], latent: int, batch: int) -> Epoch:
    """The way of Pyro's flow-prior tutorial: a DataLoader, probabilities, stock SVI and pyro.optim.Adam."""
    encoder, decoder = coders(hidden, latent)
    flow = zuko.flows.MAF(latent, transforms=3, hidden_features=(256, 256))
    parts = nn.ModuleList([encoder, decoder, flow]).to(x.device)

    def model(x: Tensor) -> None:
        pyro.module("decoder", parts[1:])
        with pyro.plate("batch", len(x)):
            z = pyro.sample("z", ZukoToPyro(flow()))
            pyro.sample("x", pyro.distributions.Bernoulli(decoder(z).sigmoid()).to_event(1), obs=x)

    def guide(x: Tensor) -> None:
        pyro.module("encoder", encoder)
        with pyro.plate("batch", len(x)):
            loc, log_scale = encoder(x).chunk(2, -1)
            pyro.sample("z", pyro.distributions.Normal(loc, log_scale.exp()).to_event(1))

    pyro.clear_param_store()
    torch.distributions.Distribution.set_default_validate_args(False)  # as importing Zuko leaves it there
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), pyro.infer.Trace_ELBO())
    loader = DataLoader(Digits(x), batch, shuffle=True)
    return lambda: [svi.step(images.to(x.device).round().flatten(1)) for images, _ in loader]


def plain_torch(x: Tensor, hidden: tuple[int, ...], latent: int, batch: int, bf16: bool = False) -> Epoch:
    """A hand-written ELBO with a normal prior, data in one tensor and a fused Adam."""
    encoder, decoder = (net.to(x.device) for net in coders(hidden, latent))
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], fused=True)

    def epoch() -> None:
        for index in torch.randperm(len(x), device=x.device).split(batch):
            rows = x[index].flatten(1)
            with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16):
                loc, log_scale = encoder(rows).float().chunk(2, -1)
                logits = decoder(loc + log_scale.exp() * torch.randn_like(loc)).float()
            kl = ((loc.square() + (2 * log_scale).exp() - 1) / 2 - log_scale).sum()
            optimizer.zero_grad()
            (F.binary_cross_entropy_with_logits(logits, rows, reduction="sum") + kl).backward()
            optimizer.step()

    return epoch


def numpyro_scan(x: Tensor, hidden: tuple[int, ...], latent: int, batch: int, bf16: bool = False) -> Epoch:
    """NumPyro with a normal prior: a whole epoch, shuffling too, is one jitted scan with donated state."""
    dtype, data = jnp.bfloat16 if bf16 else jnp.float32, jnp.asarray(x.flatten(1).cpu().numpy())

    def apply(name: str, h: jax.Array, widths: tuple[int, ...]) -> jax.Array:
        for k, shape in enumerate(pairwise(widths)):
            weight = numpyro.param(f"{name}{k}w", lambda key, s=shape: jax.random.normal(key, s) / (3 * s[0]) ** 0.5)
            h = jnp.dot(
                (jax.nn.relu(h) if k else h).astype(dtype), weight.astype(dtype), preferred_element_type=jnp.float32
            )
            h = h + numpyro.param(f"{name}{k}b", jnp.zeros(shape[1]))
        return h

    def model(rows: jax.Array) -> None:
        with numpyro.plate("batch", batch):
            z = numpyro.sample("z", nd.Normal().expand([latent]).to_event(1))
            logits = apply("decoder", z, (latent, *hidden, 784))
            numpyro.sample("x", nd.Bernoulli(logits=logits, validate_args=False).to_event(1), obs=rows)

    def guide(rows: jax.Array) -> None:
        loc, log_scale = jnp.split(apply("encoder", rows, (784, *hidden, 2 * latent)), 2, -1)
        with numpyro.plate("batch", batch):
            numpyro.sample("z", nd.Normal(loc, jnp.exp(log_scale), validate_args=False).to_event(1))

    svi = numpyro.infer.SVI(model, guide, optax.adam(1e-3), numpyro.infer.Trace_ELBO())

    def scan(state: object, data: jax.Array) -> tuple:
        order = jax.random.permutation(state.rng_key, len(data))[: len(data) // batch * batch].reshape(-1, batch)
        return jax.lax.scan(lambda state, index: svi.update(state, data[index]), state, order)

    jitted, states = jax.jit(scan, donate_argnums=0), [svi.init(jax.random.PRNGKey(0), data[:batch])]

    def epoch() -> None:
        states[0], losses = jitted(states[0], data)
        assert jnp.isfinite(losses).all()  # this also waits for the result

    return epoch


def pythae_model(hidden: tuple[int, ...], latent: int) -> models.VAE:
    """pythae's VAE on the same networks."""
    networks = coders(hidden, latent)

    class Encoder(BaseEncoder):
        def __init__(self) -> None:
            super().__init__()
            self.layers = networks[0]

        def forward(self, x: Tensor) -> ModelOutput:
            loc, log_variance = self.layers(x.flatten(1)).chunk(2, -1)
            return ModelOutput(embedding=loc, log_covariance=log_variance)

    class Decoder(BaseDecoder):
        def __init__(self) -> None:
            super().__init__()
            self.layers = networks[1]

        def forward(self, z: Tensor) -> ModelOutput:
            return ModelOutput(reconstruction=self.layers(z).sigmoid())

    config = models.VAEConfig(input_dim=(1, 28, 28), latent_dim=latent, reconstruction_loss="bce")
    return models.VAE(config, Encoder(), Decoder())


def pythae_loop(x: Tensor, hidden: tuple[int, ...], latent: int, batch: int) -> Epoch:
    """pythae's loss in a bare loop, which spares it its trainer's overhead."""
    model = pythae_model(hidden, latent).to(x.device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def epoch() -> None:
        for index in torch.randperm(len(x), device=x.device).split(batch):
            optimizer.zero_grad()
            model({"data": x[index]}).loss.backward()
            optimizer.step()

    return epoch
