"""The arguments of a `VAE` that suit some data."""

from collections.abc import Hashable, Mapping
from typing import Any

from .data import Schema, frames, open_rows
from .data.opening import row_shape, without_y
from .data.table import Table


def choose(data: Any, types: Mapping[Hashable, str] | None, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were `given`, and a choice for the others that follow from the data."""
    chosen = _choice(without_y(data), types, _name(given.get("decoder")), given.get("shape"))
    for key in ("prior", "encoder", "decoder", "net"):
        spec = given.get(key)
        if isinstance(_name(spec), str) and _name(spec) == _name(chosen.get(key)):  # the options still suit the data
            given = given | {key: (_name(spec), _options(chosen[key]) | _options(spec))}
        elif callable(getattr(spec, "parameters", None)) and not isinstance(spec, type):  # a module has its own size
            chosen.pop("latent", None)
    return chosen | given


def _name(spec: Any) -> Any:
    return spec[0] if isinstance(spec, (tuple, list)) else spec


def _options(spec: Any) -> dict[str, Any]:
    return dict(spec[1]) if isinstance(spec, (tuple, list)) else {}


def _choice(x: Any, types: Mapping[Hashable, str] | None, decoder: Any, shape: Any) -> dict[str, Any]:
    if decoder in (None, "table") and (frames.library_of(x) or types):
        table = Table.of(x, types or {})
        return _for_table(len(table.modelled), len(x)) | {"layout": table}
    if types:
        raise ValueError("types is for the table decoder: leave out one of them")
    rows = open_rows(x, Schema.checked(shape or row_shape(x), 0, 0, True, None, new=True))
    missing = sum(int(batch.x.isnan().sum()) for batch in rows.batches(rows.chunk)) > 0
    if len(rows.schema.shape) == 1 and decoder in (None, "table"):
        return _for_table(rows.schema.shape[0], len(rows))
    return {"shape": rows.schema.shape, "decoder": "gaussian", "missing": missing}


def _for_table(columns: int, rows: int) -> dict[str, Any]:
    options = {"width": 32, "blocks": 1, "dropout": 0.2} if rows < 1500 else {"dropout": 0.1} if rows < 10_000 else {}
    latent = min(columns, 8) if columns <= 64 else 32
    return {"shape": (columns,), "prior": "mixture", "decoder": ("table", options), "latent": latent, "missing": True}
