"""Checks on arguments, and the limits past which a model is refused."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

MAX_LATENT = 4096
MAX_GRID = 2**16
MAX_STEPS = 2**16  #: in a row, where rows may differ in length
MAX_WEIGHTS = 10**9
MAX_LAYERS = 10_000


def integer(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """Return `value` as an int, or raise an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be an integer {span}, not {value!r}")
    return int(value)


def number(name: str, value: Any, *, zero: bool = False) -> float:
    """Return `value` as a finite float that is positive or, if allowed, zero."""
    real = isinstance(value, Real) and not isinstance(value, bool)
    if not real or not (0 < value < math.inf or (zero and value == 0)):
        raise ValueError(f"{name} must be a {'non-negative' if zero else 'positive'} number, not {value!r}")
    return float(value)


def sizes(name: str, values: Any) -> tuple[int, ...]:
    """Return one positive integer, or a sequence of them, as a tuple."""
    values = values if isinstance(values, (tuple, list)) else (values,)
    return tuple(integer(f"each size in {name}", value) for value in values)


@dataclass
class _Allowance:
    limit: int
    reason: str
    weights: int = 0
    layers: int = 0


_allowance: ContextVar[_Allowance | None] = ContextVar("allowance", default=None)


@contextmanager
def allowance(limit: int = MAX_WEIGHTS, reason: str = "the limit") -> Iterator[None]:
    """Cap the weights of the built-in parts made inside. An outer allowance stays in force."""
    token = _allowance.set(_allowance.get() or _Allowance(limit, reason))
    try:
        yield
    finally:
        _allowance.reset(token)


def reserve(weights: int, layers: int = 1) -> None:
    """Count weights against the allowance, before they are allocated."""
    account = _allowance.get() or _Allowance(MAX_WEIGHTS, "the limit")
    account.weights += weights
    account.layers += layers
    if account.weights > account.limit:
        raise ValueError(
            f"the model asks for at least {account.weights:,} weights, and {account.reason} is "
            f"{account.limit:,}: lower latent, shape or the sizes in the parts' options"
        )
    if account.layers > MAX_LAYERS:
        raise ValueError(f"the model asks for more than {MAX_LAYERS:,} layers, which is the limit")
