"""Finds the domain of some data, and with it the arguments of a `VAE` that suit that data."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from .data import Domain, Rows, Schema, open_rows
from .data.domain import DOMAINS, find_domain
from .data.items import as_pair, refuse_unused_values
from .data.opening import is_pair, row_shape
from .parts.contract import KINDS
from .registry import name_of, options_of
from .runtime import signature


def choose(data: Any, domain: str | None, hints: dict[str, Any], given: dict[str, Any]) -> tuple[dict[str, Any], Rows]:
    """The arguments that were `given` with a choice for the others, and the rows that it was made from."""
    data, y = data if is_pair(data) else (data, None)
    layout, x = _detect(data, domain, hints, given)
    shape = given.get("shape") or (len(layout.names) if layout.names else row_shape(x, layout))
    rows = open_rows(x, Schema.checked(shape, 0, 0, True, layout))
    if rows.index is None:  # a stream must be read to be counted
        rows.check()
    offers: Any = {"arguments": given, "named": domain is not None, "y": y}
    chosen = {"shape": rows.schema.shape, "layout": layout} | _call(layout.defaults, rows, **offers)
    if any(isinstance(given.get(kind), nn.Module) for kind in KINDS):  # a module has its own number of latents
        chosen.pop("latent", None)
    for key in (*KINDS, "net"):
        name = name_of(given.get(key))
        if isinstance(name, str) and name == name_of(chosen.get(key)):  # the chosen options still suit the data
            given = given | {key: (name, options_of(chosen[key]) | options_of(given[key]))}
    return chosen | given, rows


def _detect(data: Any, name: str | None, hints: dict[str, Any], given: dict[str, Any]) -> tuple[Domain, Any]:
    """The first layout that a domain finds, and the data as that domain reads it."""
    hints = {
        key: value
        for key, value in hints.items()
        if value is not None and not (isinstance(value, Mapping) and not value)
    }
    asked = list(reversed(DOMAINS.values())) if name is None else [find_domain(name)]
    if not (able := [domain for domain in asked if _takes(domain.detect, hints)]):
        whose = "any domain" if name is None else f"the domain {name!r}"
        raise TypeError(f"from_data got {', '.join(hints)}, which neither VAE nor {whose} takes")
    for domain in able:
        x = data
        if domain.array_like and isinstance(data, Mapping):
            refuse_unused_values(data, batched=True)
            x = as_pair(data)[0]
        if (layout := _call(domain.detect, x, hints, arguments=given, named=name is not None)) is not None:
            return layout, x
    with_hints = f" with {', '.join(hints)}" if hints else ""
    raise ValueError(f"the domain {able[-1].name!r} does not recognise this {type(data).__name__}{with_hints}")


def _takes(detect: Callable, hints: dict[str, Any]) -> bool:
    try:
        signature(detect).bind_partial(None, **hints)
    except TypeError:
        return False
    return True


def _call(method: Callable, value: Any, hints: Mapping[str, Any] | None = None, **offers: Any) -> Any:
    """Call a domain's method with all of the hints, and those of the offers that its signature names."""
    wanted = signature(method).parameters
    return method(value, **(hints or {}), **{key: offer for key, offer in offers.items() if key in wanted})
