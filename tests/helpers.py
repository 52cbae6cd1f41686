"""Small models and data that many tests share."""

import copy
import math
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.distributions import Bernoulli, Independent, Normal, StudentT, kl_divergence
from torch.testing import assert_close

from pyro_vae import VAE, registry
from pyro_vae.backends.cuda import Recording
from pyro_vae.backends.replay import Replay
from pyro_vae.inference.tracer import Tracer
from pyro_vae.training import Request, plan

ROOT = Path(__file__).parents[1]
#: The built-in parts that go with any rows of one shape. The others have their tests in `domains/`.
PRIORS, ENCODERS, DECODERS, NETS = (
    [name for name in names if name not in ("recurrent", "series", "tokens", "steps", "outlined")]
    for names in (registry.PRIORS, registry.ENCODERS, registry.DECODERS, registry.NETS)
)
SMALL = {
    "maf": {"transforms": 2, "hidden_features": (8,)},
    "nsf": {"hidden_features": (8,)},
    "iaf": {"hidden_features": (8,), "features": 4},
    "mixture": {"components": 3, "covariance": "full"},
    "flow_matching": {"width": 8, "steps": 4},
    "pyramid": {"width": 8, "blocks": 1, "transforms": 1},
    "outlined": {"width": 8},
    "vamp": {"components": 5},
    "categorical": {"levels": 20},
    "table": {"width": 8, "blocks": 1, "components": 2},
    "mlp": {"hidden": (16,)},
    "resmlp": {"width": 16, "blocks": 1},
    "conv": {"channels": 2, "width": 8},
}
EVERY_PART = [
    *({"prior": name} for name in PRIORS),
    *({"encoder": name, "prior": "vamp"} for name in ENCODERS),
    *({"decoder": name, "missing": name != "counts"} for name in DECODERS),
    {"net": "conv", "shape": (2, 9, 17)},
    {"prior": "maf", "latent": 1},
]


def suits(decoder, shape):
    return decoder != "table" or len(shape) == 1


def tiny(prior="normal", encoder="diagonal", decoder="bernoulli", net="resmlp", **settings):
    given = {"prior": prior, "encoder": encoder, "decoder": decoder, "net": net}
    specs = {kind: (s, SMALL.get(s, {})) if isinstance(s, str) else s for kind, s in given.items()}
    return VAE(**specs, **{"shape": (6,), "latent": 2, **settings})


def rows(n=40, shape=(6,), decoder="bernoulli"):
    """Correlated cells that suit the decoder."""
    generator = torch.Generator().manual_seed(n)
    level = torch.randn(n, *[1] * len(shape), generator=generator)
    real = 2 * level + torch.randn(n, *shape, generator=generator)
    match decoder:
        case "bernoulli":
            return (real > 0).float()
        case "continuous_bernoulli":
            return real.sigmoid()
        case "gaussian" | "table":
            return real
        case "pixels":
            return (128 + 40 * real).round().clamp(0, 255)
    return (real + 4).round().clamp(0, 19)


def fit(vae, data, **options):
    return vae.fit(data, **{"epochs": 2, "progress": False, **options})


def shake(module, size=0.1):
    """Move the weights off their start, where flows are the identity."""
    for parameter in module.parameters():
        parameter.data += size * torch.randn_like(parameter)
    return module


def same_weights(a, b):
    return all(torch.equal(p, q) for p, q in zip(a.state_dict().values(), b.state_dict().values(), strict=True))


def repeatably(function, *arguments, **options):
    torch.manual_seed(1)
    return function(*arguments, **options)


def stop_at(epoch):
    def stop(vae, history):
        if len(history) == epoch:
            raise KeyboardInterrupt

    return stop


def count_replays(monkeypatch):
    """A list that grows whenever a recorded step runs, on a CPU or a GPU."""
    calls = []
    for kind in (Replay, Recording):
        monkeypatch.setattr(kind, "__call__", lambda *a, call=kind.__call__: calls.append(1) or call(*a))
    return calls


def captured_and_plain(vae, data, monkeypatch, rtol=1e-4, lr_scale=1, **options):
    """Train twins both ways. Plain SGD does not magnify rounding, as Adam does where a gradient is near zero."""
    results, replays = [], count_replays(monkeypatch)
    for steps in (0, 10**9):
        monkeypatch.setattr(plan, "CAPTURE_STEPS", steps)
        twin = copy.deepcopy(vae)
        sgd = lambda weights: torch.optim.SGD(weights, lr=1e-3 * lr_scale)  # noqa: E731
        history = repeatably(fit, twin, data, optimizer=sgd, **{"batch_size": 16, **options})
        results.append((twin.state_dict(), history.train_loss))
        assert bool(replays) == (steps == 0)
        replays.clear()
    assert_close(*results, atol=rtol / 10, rtol=rtol)


def python(*arguments, cwd=None, check=True, gpu=False):
    """Run a new Python process that can import these helpers."""
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=env, capture_output=True, encoding="utf-8", errors="replace", timeout=900
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def torchrun(script, **options):
    """Run a script as two processes on loopback."""
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python("-m", "torch.distributed.run", *launch, script, **options)


class Student(nn.Module):
    def __init__(self, latent, df=4.0):
        super().__init__()
        self.df = df
        self.log_scale = nn.Parameter(torch.zeros(latent))

    def forward(self):
        return Independent(StudentT(self.df, 0.0, self.log_scale.exp()), 1)


class OwnEncoder(nn.Module):
    def __init__(self, shape=(6,), latent=2, middle=()):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(shape[0], 8), *middle, nn.Tanh(), nn.Linear(8, 2 * latent))

    def forward(self, x):
        h = self.layers(x.flatten(0, -2)).reshape(*x.shape[:-1], -1)
        loc, log_scale = h.chunk(2, -1)
        return Independent(Normal(loc, log_scale.exp()), 1)


class OwnDecoder(nn.Module):
    def __init__(self, latent=2, shape=(6,)):
        super().__init__()
        self.linear = nn.Linear(latent, shape[0])

    def forward(self, z):
        return Independent(Bernoulli(self.linear(z).sigmoid()), 1)


def make_plan(vae, x, **options):
    return plan.make_plan(Request(**options), Tracer(vae), Tracer(vae).open(x), False)


def lattice(latent, reach=12, count=401):
    ticks = torch.linspace(-reach, reach, count)
    return torch.cartesian_prod(*[ticks] * latent).reshape(-1, latent), latent * math.log(2 * reach / (count - 1))


def exact_kl(vae, x):
    q = vae.encoder(x).base_dist
    return kl_divergence(Normal(q.loc, q.scale), Normal(0, 1)).mean(0)
