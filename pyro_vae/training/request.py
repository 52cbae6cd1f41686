"""What the caller asked of `fit`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from pyro.infer import ELBO

from ..limits import integer, number

Curve = Callable[[float], float]  #: a function of the fraction of the run that is done

SMALL = 10_000  #: with fewer rows than this and no `epochs`, training stops early


@dataclass(frozen=True)
class Request:
    """The arguments of `VAE.fit` that decide the weights, checked."""

    epochs: int | None = None
    batch_size: int | None = None
    lr: float | Curve | None = None
    optimizer: Callable | None = None
    objective: Any = "elbo"
    beta: float | Curve = 1.0
    warmup: float | None = None
    patience: int | None = None
    only: str | None = None
    precision: str = "auto"
    free_bits: float = 0.0
    compile: bool | None = None
    penalty: Callable | None = None
    own_loop: bool = False  #: the caller takes the steps, so without `epochs` the run has no known end

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "patience"):
            if getattr(self, name) is not None:
                integer(name, getattr(self, name))
        for name in ("lr", "beta", "warmup", "free_bits"):
            value = getattr(self, name)
            if callable(value) and name in ("lr", "beta"):
                for point in range(1001):  # a bad value is better found now than an hour into the run
                    value_at(name, value, point / 1000)
                if self.own_loop and self.epochs is None:
                    raise ValueError(f"{name} is a function of the fraction of the run that is done, so give epochs")
            elif value is not None or name in ("beta", "free_bits"):
                number(name, value, zero=name != "lr")
        if callable(self.beta) and self.warmup:
            raise ValueError("beta is a function, so put the warmup into it")
        if self.free_bits and self.objective != "elbo":
            raise ValueError("free_bits is a floor for the ELBO's KL term: leave out objective")
        draws_of(self.objective)
        if self.precision not in ("auto", "float32"):
            raise ValueError(f"precision must be 'auto' or 'float32', not {self.precision!r}")
        if self.compile not in (None, True, False):
            raise ValueError(f"compile must be True, False or None, not {self.compile!r}")
        if self.only not in (None, "prior"):
            raise ValueError(f"only must be 'prior' or None, not {self.only!r}")
        if self.only and (self.objective != "elbo" or self.beta != 1 or self.warmup or self.free_bits):
            raise ValueError("only='prior' maximises the plain ELBO: leave out objective, beta, warmup and free_bits")
        if self.penalty is not None and not callable(self.penalty):
            raise TypeError("penalty must be a function of (vae, x, z) that gives one number for the batch")
        if self.penalty is not None and (self.only or isinstance(self.objective, ELBO)):
            raise ValueError("penalty goes with objective='elbo' or 'iwae', on the whole model: leave out the others")
        if self.optimizer is not None and not callable(self.optimizer):
            raise TypeError("optimizer must be a function, such as lambda p: torch.optim.Adam(p, lr=1e-3)")
        if self.optimizer is not None and self.lr is not None:
            raise ValueError("lr is for the default optimizer: set it inside your optimizer function")

    def rows_to_stop_by(self, rows: int) -> int:
        """How many rows to set aside for early stopping, which the caller did not ask for."""
        if self.own_loop or self.epochs or self.patience or not 2 <= rows < SMALL:
            return 0
        return min(500, max(round(0.12 * rows), min(4, math.ceil(rows / 5))))

    def stated(self) -> list[str]:
        """The fields of a `Plan` that follow from what the caller said, and from no default that may change."""
        optional = ("epochs", "batch_size", "lr", "warmup", "patience")
        always = ["objective", "draws", "beta", "only", "precision", "optimizer", "free_bits", "penalty"]
        return always + [name for name in optional if getattr(self, name) is not None]


def value_at(name: str, curve: Curve, fraction: float) -> float:
    try:
        value: Any = curve(fraction)
    except TypeError as error:
        raise TypeError(f"{name} must be a number, or a function of the fraction of the run that is done") from error
    return number(f"{name}({fraction:g})", value.item() if isinstance(value, torch.Tensor) else value, zero=True)


def draws_of(objective: Any) -> int:
    """How many draws of each row the objective takes. Raises an error if `fit` does not know it."""
    match objective:
        case ELBO() if type(objective).__name__.startswith("Jit"):  # it looks for the weights in Pyro's store
            raise ValueError(f"fit cannot use a {type(objective).__name__}: use objective='elbo', with compile=True")
        case "elbo" | ELBO():
            return 1
        case "iwae":
            return 5
        case ("iwae", Mapping() as options) if options.keys() <= {"samples"}:
            return integer("the objective's samples", options.get("samples", 5))
    raise ValueError(f"objective must be 'elbo', ('iwae', {{'samples': k}}) or a Pyro ELBO, not {objective!r}")
