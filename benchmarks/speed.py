"""pyro_vae beside its peers, interleaved. Run it on an idle machine."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import jax
import peers
import torch
from common import header, interleave, ratios, seconds, spread

from pyro_vae import VAE, datasets
from pyro_vae.kernels import has_bf16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["steps", "evaluate", "quality"], help="steps, evaluate, quality")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
args = parser.parse_args()

DEVICE = torch.device(args.device)
BF16 = has_bf16(DEVICE)
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the GPU's memory
jax.config.update("jax_platforms", args.device)

train, test = datasets.mnist()
LARGE, SMALL = ((1024, 1024), 16, 256), ((400,), 20, 128)  # hidden layers, latent, batch
TARGET, EPOCHS = 74.6, 3
PRECISIONS = {"pyro_vae": "auto"} | ({"pyro_vae, float32": "float32"} if BF16 else {})  # without bf16 they are one

# A process of its own, so that every lazy import and the capture of the step count in the time.
WHOLE_FIT = """
import json, sys, time, pyro
from pyro_vae import VAE, datasets
train, test = datasets.mnist()
pyro.set_rng_seed(int(sys.argv[1]))
vae = VAE(prior="maf")
start = time.perf_counter()
vae.fit(train, epochs=int(sys.argv[2]), precision=sys.argv[3], device=sys.argv[4], progress=False)
print(json.dumps([time.perf_counter() - start, -vae.evaluate(test, samples=10).elbo]))
"""


def ours(x: torch.Tensor, prior: str, setup: tuple, precision: str) -> Callable[[], float]:
    """Milliseconds a step, over the epochs of a `fit` call after its first."""
    hidden, latent, batch = setup
    vae = VAE(prior, latent=latent, net=("mlp", {"hidden": hidden}))

    def measure() -> float:
        times = vae.fit(
            x, epochs=4, batch_size=batch, lr=1e-3, precision=precision, device=DEVICE, progress=False
        ).seconds
        return 1000 * (times[-1] - times[0]) / 3 / (len(x) // batch)

    return measure


def theirs(make: Callable, x: torch.Tensor, setup: tuple, **options: bool) -> Callable[[], float]:
    epoch = make(x.to(DEVICE), *setup, **options)
    epoch()  # warm-up and compilation
    return lambda: 1000 * seconds(epoch) / (len(x) // setup[2])


def table(title: str, unit: str, results: dict[str, list[float]]) -> None:
    print(f"{title}\n\n| contender | {unit} | times that of pyro_vae |\n|---|---|---|")
    for name, values in results.items():
        print(f"| {name} | {spread(values)} | {spread(ratios(values, results['pyro_vae']))} |")
    print(flush=True)


def steps() -> None:
    for title, prior, setup, count in [
        ("The flow-prior architecture", "maf", LARGE, 50),
        ("The same networks with a normal prior", "normal", LARGE, 50),
        ("784-400-20 at batch 128", "normal", SMALL, 400),
    ]:
        x = train.x[: count * setup[2]]
        contenders = {name: ours(x, prior, setup, precision) for name, precision in PRECISIONS.items()}
        if prior == "maf":
            contenders["yardstick"] = theirs(peers.yardstick, x, setup)
        else:
            for name, make in {"NumPyro": peers.numpyro_scan, "plain PyTorch": peers.plain_torch}.items():
                contenders[name] = theirs(make, x, setup)
                if BF16:
                    contenders[f"{name}, bf16"] = theirs(make, x, setup, bf16=True)
            contenders["pythae"] = theirs(peers.pythae_loop, x, setup)
        table(title, "ms a step", interleave(contenders, args.rounds))


def evaluate() -> None:
    x, (hidden, latent, _) = test.x[: 50 if args.device == "cpu" else 200].to(DEVICE), LARGE
    vae = VAE(latent=latent, net=("mlp", {"hidden": hidden})).to(DEVICE)
    model = peers.pythae_model(hidden, latent).to(DEVICE).eval()
    contenders = {"pyro_vae": partial(vae.evaluate, x, 1000)}
    contenders |= {
        f"pythae, batches of {size}": partial(torch.no_grad()(model.get_nll), x, 1000, size) for size in (100, 1000)
    }
    timed = {name: lambda work=work: 1000 * seconds(work) / len(x) for name, work in contenders.items()}
    table("Evaluation with 1,000 draws, in float32", "ms a row", interleave(timed, args.rounds))


def quality() -> None:
    losses: dict[str, list[float]] = {precision: [] for precision in PRECISIONS.values()}

    def whole_fit(precision: str) -> float:
        command = [sys.executable, "-c", WHOLE_FIT, str(len(losses[precision])), str(EPOCHS), precision, args.device]
        time, loss = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        losses[precision].append(loss)
        return time

    epoch = peers.yardstick(train.x.to(DEVICE), *LARGE)
    contenders = {name: partial(whole_fit, precision) for name, precision in PRECISIONS.items()}
    contenders["yardstick (50 times one epoch)"] = lambda: 50 * seconds(epoch)
    table(
        f"A whole fit of {EPOCHS} epochs, towards a test −ELBO of {TARGET}",
        "seconds",
        interleave(contenders, args.rounds),
    )
    for precision, values in losses.items():
        verdict = "reached" if max(values) <= TARGET else "MISSED"
        print(f"precision={precision!r}: test −ELBO {spread(values)}, {verdict}")


header("numpyro", "jax", "pythae", device=DEVICE)
for part in args.parts:
    {"steps": steps, "evaluate": evaluate, "quality": quality}[part]()
