"""What the caller asked of `fit`, and the choices that fill in the rest."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from pyro.infer import ELBO

from ..backends.kernels import has_bf16
from ..data import Rows
from ..limits import integer, number
from ..nets import Net
from ..runtime import first_tensor

if TYPE_CHECKING:
    from ..vae import VAE

SMALL = 10_000  #: with fewer rows than this and no `epochs`, training stops early
CAPTURE_STEPS = 200  #: a shorter run does not repay the capture of its step
CAPTURE_WIDTH = 2**14  #: with this many numbers for a row, Python's share of a step is slight and recording is costly
CAPTURE_CELLS = 2**25  #: the like limit for a whole batch on a GPU, where a graph also holds memory of its own


@dataclass(frozen=True)
class Request:
    """The arguments of `VAE.fit` that decide the weights, checked."""

    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    optimizer: Callable | None = None
    objective: Any = "elbo"
    beta: float = 1.0
    warmup: float | None = None
    patience: int | None = None
    only: str | None = None
    precision: str = "auto"

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "patience"):
            if getattr(self, name) is not None:
                integer(name, getattr(self, name))
        for name in ("lr", "warmup"):
            if getattr(self, name) is not None:
                number(name, getattr(self, name), zero=name == "warmup")
        number("beta", self.beta, zero=True)
        _draws(self.objective)
        if self.precision not in ("auto", "float32"):
            raise ValueError(f"precision must be 'auto' or 'float32', not {self.precision!r}")
        if self.only not in (None, "prior"):
            raise ValueError(f"only must be 'prior' or None, not {self.only!r}")
        if self.only and (self.objective != "elbo" or self.beta != 1 or self.warmup):
            raise ValueError("only='prior' maximises the plain ELBO: leave out objective, beta and warmup")
        if self.optimizer is not None and not callable(self.optimizer):
            raise TypeError("optimizer must be a function, such as lambda p: torch.optim.Adam(p, lr=1e-3)")
        if self.optimizer is not None and self.lr is not None:
            raise ValueError("lr is for the default optimizer: set it inside your optimizer function")

    def stops_by_itself(self, rows: int) -> bool:
        """Whether to set rows aside for early stopping, which the caller did not ask for."""
        return self.epochs is None and self.patience is None and 20 <= rows < SMALL


def _draws(objective: Any) -> int:
    match objective:
        case "elbo" | ELBO():
            return 1
        case "iwae":
            return 5
        case ("iwae", Mapping() as options) if options.keys() <= {"samples"}:
            return integer("the objective's samples", options.get("samples", 5))
    raise ValueError(f"objective must be 'elbo', ('iwae', {{'samples': k}}) or a Pyro ELBO, not {objective!r}")


@dataclass(frozen=True)
class Plan:
    """Every choice of a run, as `config.json` records it."""

    rows: int
    epochs: int
    batch_size: int
    steps: int  #: in an epoch
    objective: str
    draws: int
    beta: float
    warmup: float  #: in epochs
    patience: int | None
    only: str | None
    bf16: bool
    captured: bool
    optimizer: str = "given"
    schedule: str | None = None
    lr: float | None = None
    betas: tuple[float, float] | None = None
    weight_decay: float | None = None
    clip: float | None = None

    def captured_sizes(self) -> list[int]:
        """The sizes of the batches whose step is captured. An epoch's short last batch comes only once in each."""
        last = [self.rows % self.batch_size] if self.epochs >= CAPTURE_STEPS else []
        return [self.batch_size, *last] if self.captured else []

    def kl_weight(self, step: int) -> float:
        return self.beta * min(1.0, (step + 1) / (self.warmup * self.steps)) if self.warmup else self.beta

    def rate(self, step: int) -> float:
        """The learning rate as a fraction of its peak."""
        total = self.epochs * self.steps
        return max(0.0, min((step + 1) / math.ceil(min(100, total / 20)), 1 - step / total))


def make_plan(request: Request, vae: "VAE", rows: Rows, stops: bool) -> Plan:
    """Choose what the request leaves open. Nothing here depends on a timing."""
    count, draws, anchor = len(rows), _draws(request.objective), first_tensor(vae)
    if request.batch_size and rows.batch_size and request.batch_size != rows.batch_size:
        raise ValueError(f"batch_size is {request.batch_size}, but the loader's is {rows.batch_size}: give one")
    suited = min(256 if count >= SMALL else 64, max(8, 2**24 // (vae._width * draws)))
    batch_size = min(count, int(request.batch_size or rows.batch_size or suited))
    steps = rows.steps(batch_size)
    budget = 1500 if request.only else 3000 if count < SMALL else 9400
    epochs = int(request.epochs or min(1000, max(3, round(budget / steps))))

    ours = request.optimizer is None
    stock = isinstance(request.objective, ELBO)
    warmup = request.warmup
    if warmup is None:  # a long one would let small data be memorised before early stopping may act
        warmup = min(epochs / 3, 10) if ours and not request.only else 0
    trained = [vae.prior] if request.only else [vae.prior, vae.encoder, vae.decoder]
    largest = max((p.numel() for net in vae.modules() if isinstance(net, Net) for p in net.parameters()), default=0)
    cells = vae._width * batch_size * draws
    light = cells <= CAPTURE_CELLS if anchor.is_cuda else anchor.is_cpu and vae._width < CAPTURE_WIDTH
    default = {
        "optimizer": "AdamW",
        "schedule": "linear rise over 100 steps or a twentieth of the run, then linear decay to zero",
        "lr": float(request.lr or round(min(5e-3, 0.026 / (epochs * steps) ** 0.25), 5)),
        "betas": (0.9, 0.99),
        "weight_decay": 0.1,
        "clip": 100.0,
    }
    return Plan(
        rows=count,
        epochs=epochs,
        batch_size=batch_size,
        steps=steps,
        objective=type(request.objective).__name__ if stock else "elbo" if draws == 1 else "iwae",
        draws=request.objective.num_particles if stock else draws,
        beta=float(request.beta),
        warmup=float(warmup),
        patience=int(request.patience) if request.patience else max(10, epochs // 5) if stops else None,
        only=request.only,
        bf16=request.precision == "auto"
        and anchor.dtype == torch.float32
        and not request.only
        and largest * batch_size * draws >= 2**23
        and has_bf16(anchor.device),
        captured=light and not stock and epochs * steps >= CAPTURE_STEPS and _capturable(vae, trained),
        **(default if ours else {}),  # type: ignore[arg-type]
    )


def _capturable(vae: "VAE", trained: list[torch.nn.Module]) -> bool:
    """Whether each part that a step runs allows capture. Hooks are Python, which a replay would skip."""
    if len(trained) == 1 and hasattr(vae.prior, "encoder"):
        trained = [*trained, vae.encoder]
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    hooked = any(getattr(holder, name, None) for holder in (*vae.modules(), *vae.parameters()) for name in hooks)
    overridden = any(getattr(vae, name).__module__ != "pyro_vae.vae" for name in ("model", "guide"))
    return all(getattr(part, "capturable", False) for part in trained) and not hooked and not overridden
