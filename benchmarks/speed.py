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
from pyro_vae.backends.kernels import has_bf16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["steps", "evaluate", "quality"], help="%(default)s and recipe")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
args = parser.parse_args()

DEVICE = torch.device(args.device)
BF16 = has_bf16(DEVICE)
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or JAX takes most of the GPU's memory
jax.config.update("jax_platforms", args.device)

train, test = datasets.mnist()
LARGE, SMALL = ((1024, 1024), 16, 256), ((400,), 20, 128)  # hidden layers, latent, batch
TARGET, EPOCHS = 74.6, 2
PRECISIONS = {"pyro_vae": "auto"} | ({"pyro_vae, float32": "float32"} if BF16 else {})  # without bf16 they are one

# A process of its own, so that every lazy import and the capture of the step count in the time.
WHOLE_FIT = """
import functools, json, time, pyro, torch
from pyro_vae import VAE, datasets
train, test = datasets.mnist()
pyro.set_rng_seed({seed})
vae = VAE(prior="maf", {model})
start = time.perf_counter()
vae.fit(train, device={device!r}, progress=False, {training})
print(json.dumps([time.perf_counter() - start, -vae.evaluate(test, samples=10).elbo, vae.history.train_loss[-1]]))
"""


def whole_fit(seed: int, model: str, training: str) -> list[float]:
    """The seconds, test -ELBO and training loss, given the arguments of `VAE` and of `fit` as code."""
    code = WHOLE_FIT.format(seed=seed, model=model, training=training, device=args.device)
    return json.loads(subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True).stdout)


def ours(x: torch.Tensor, prior: str, setup: tuple, **options: object) -> Callable[[], float]:
    """Milliseconds a step, over the epochs of a `fit` call after its first."""
    hidden, latent, batch = setup
    vae = VAE(prior, latent=latent, net=("mlp", {"hidden": hidden}))

    def measure() -> float:
        times = vae.fit(x, epochs=4, batch_size=batch, lr=1e-3, device=DEVICE, progress=False, **options).seconds
        return 1000 * (times[-1] - times[0]) / 3 / (len(x) // batch)

    return measure


def theirs(make: Callable, x: torch.Tensor, setup: tuple, **options: bool) -> Callable[[], float]:
    epoch = make(x.to(DEVICE), *setup, **options)
    epoch()  # warm-up and compilation
    return lambda: 1000 * seconds(epoch) / (len(x) // setup[2])


def table(title: str, unit: str, results: dict[str, list[float]]) -> None:
    first = next(iter(results))
    print(f"{title}\n\n| contender | {unit} | times that of {first} |\n|---|---|---|")
    for name, values in results.items():
        print(f"| {name} | {spread(values)} | {spread(ratios(values, results[first]))} |")
    print(flush=True)


def steps() -> None:
    large_steps = 50 if args.device == "cpu" else 200  # a GPU needs more for a steady figure
    for title, prior, setup, count in [
        ("The flow-prior architecture", "maf", LARGE, large_steps),
        ("The same networks with a normal prior", "normal", LARGE, large_steps),
        ("784-400-20 at batch 128", "normal", SMALL, 200),
    ]:
        x = train.x[: count * setup[2]]
        contenders = {"pyro_vae, compiled": ours(x, prior, setup, compile=True)}
        contenders |= {name: ours(x, prior, setup, precision=precision) for name, precision in PRECISIONS.items()}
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

    def timed(precision: str) -> float:
        time, loss, _ = whole_fit(len(losses[precision]), "", f"epochs={EPOCHS}, {precision=}")
        losses[precision].append(loss)
        return time

    epoch = peers.yardstick(train.x.to(DEVICE), *LARGE)
    contenders = {name: partial(timed, precision) for name, precision in PRECISIONS.items()}
    contenders["yardstick (50 times one epoch)"] = lambda: 50 * seconds(epoch)
    table(
        f"A whole fit of {EPOCHS} epochs, towards a test -ELBO of {TARGET}",
        "seconds",
        interleave(contenders, args.rounds),
    )
    for precision, values in losses.items():
        verdict = "reached" if max(values) <= TARGET else "MISSED"
        print(f"precision={precision!r}: test -ELBO {spread(values)}, {verdict}")


def recipe() -> None:
    """The example's flow-prior recipe, with no validation or recording. On a CPU it takes a quarter of an hour."""
    hidden, latent, batch = LARGE
    adam = "functools.partial(torch.optim.Adam, lr=1e-3, fused=True)"
    model = f"{latent=}, net=('mlp', dict({hidden=}))"
    time, _, loss = whole_fit(0, model, f"epochs=96, batch_size={batch}, precision='float32', optimizer={adam}")
    print(f"The 96 epochs of flow-prior: {time:.1f} seconds, to a training loss of {loss:.2f}\n")


header("numpyro", "jax", "pythae", device=DEVICE)
for part in args.parts:
    {"steps": steps, "evaluate": evaluate, "quality": quality, "recipe": recipe}[part]()
