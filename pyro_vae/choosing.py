"""The arguments of a `VAE` that suit some data."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from torch.distributions.constraints import nonnegative_integer

from .data import Rows, Schema, frames, open_rows
from .data.annotated import is_annotated
from .data.containers import column_names
from .data.genes import Genes
from .data.images import Images
from .data.loaders import Items
from .data.opening import row_shape, without_y
from .data.table import Table
from .files import is_plain
from .limits import MAX_GRID
from .parts.contract import BESIDE_PRIOR, KINDS


def choose(data: Any, types: Mapping[Hashable, str] | None, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were `given`, and a choice for the others that follow from the data."""
    chosen = _choice(without_y(data), types, _name(given.get("decoder")), given.get("shape"))
    had_grid = isinstance(chosen.get("latent"), tuple)
    if any(isinstance(given.get(kind), nn.Module) for kind in KINDS):  # a module has its own number of latents
        chosen.pop("latent", None)
    if had_grid and not isinstance((chosen | given).get("latent"), (tuple, list)):
        chosen = {key: value for key, value in chosen.items() if key not in ("prior", "net")}
    for key in (*KINDS, "net"):
        name = _name(given.get(key))
        if isinstance(name, str) and name == _name(chosen.get(key)):  # the chosen options still suit the data
            given = given | {key: (name, _options(chosen[key]) | _options(given[key]))}
    return chosen | given


def _name(spec: Any) -> Any:
    return spec[0] if isinstance(spec, (tuple, list)) else spec


def _options(spec: Any) -> dict[str, Any]:
    return dict(spec[1]) if isinstance(spec, (tuple, list)) else {}


def _choice(x: Any, types: Mapping[Hashable, str] | None, decoder: Any, shape: Any) -> dict[str, Any]:
    if not types and (decoder == "counts" or (decoder is None and _is_counted(x))):
        return _for_counts(x)
    if decoder in (None, "table") and (frames.library_of(x) or types):
        table = Table.of(x, types or {})
        return _for_table(len(table.modelled), len(x)) | {"layout": table}
    if types:
        raise ValueError("types is for the table decoder: leave out one of them")
    held = row_shape(x)
    last = len(held) == 3 and held[2] in (1, 3, 4) and held[0] > 4
    own = (held[2], *held[:2]) if last else held
    schema = Schema.checked(shape or own, 0, 0, True, Images(held, True, None) if last else None, new=True)
    rows, shape = open_rows(x, schema), schema.shape
    found = _look_at(rows)
    decoder = decoder or ("bernoulli" if "bits" in found else None)
    if len(shape) == 1 and decoder in (None, "table"):
        return _for_table(shape[0], len(rows))
    is_image = len(shape) == 2 or (len(shape) == 3 and shape[0] <= 4)
    white = 255 if "integers" in found else 1 if "over 255" in found else None
    decoder = decoder or ("pixels" if is_image and white else "gaussian")
    chosen = {"shape": shape, "decoder": decoder, "missing": "holes" in found}
    if is_annotated(x):
        chosen |= {"layout": _genes(x), "conditioned": BESIDE_PRIOR}
    if last or decoder == "pixels":
        chosen["layout"] = Images(held, last, (1 if "bits" in found else white) if decoder == "pixels" else None)
    if is_image and decoder in ("pixels", "gaussian") and min(shape[-2:]) >= 16:
        chosen |= _for_photographs((1, *shape)[-3:], len(rows))
    return chosen


def _is_counted(x: Any) -> bool:
    """Whether the container is one for counts. A sparse matrix of only 0 and 1 is not taken for that."""
    return is_annotated(x) or (hasattr(x, "tocsr") and x.nnz > 0 and x.tocsr().max() != 1)


def _genes(x: Any) -> Genes | None:
    names = column_names(x)
    return None if names is None else Genes(tuple(name if is_plain(name) else str(name) for name in names))


def _for_counts(x: Any) -> dict[str, Any]:
    shape, layout = row_shape(x), _genes(x)
    rows = open_rows(x, replace(Schema.checked(shape, 0, 0, False, layout, new=True), support=nonnegative_integer))
    rows.subset(rows.spread(256)).check()  # normalised values show at once, and `fit` checks the other rows
    net = ("resmlp", {"width": 64 if len(rows) < 5000 else 128})
    parts = {"prior": "mixture", "decoder": "counts", "net": net}
    return {"shape": shape, "latent": min(10, math.prod(shape)), "layout": layout, **parts}


def _look_at(rows: Rows) -> set[str]:
    """What is true of the values. Files are slow to read, so only some of them are, and `fit` checks the rest."""
    if isinstance(rows, Items):
        rows = rows.subset(rows.spread(1024))
    found = {"bits", "integers", "over 255"}
    for x, _ in rows.batches(rows.chunk):
        found |= {"holes"} if x.isnan().any() else set()
        x = x.nan_to_num(0)
        low, high = x.aminmax()
        if low < 0 or high > 255 or (x % 1).any():
            found -= {"bits", "integers"}
        if low < 0 or high > 1 or ((255 * x - (255 * x).round()).abs() >= 0.01).any():
            found -= {"bits", "over 255"}
    return found


def _for_photographs(image: tuple[int, ...], rows: int) -> dict[str, Any]:
    patch = 4 if max(image[1:]) <= 64 else 8 if max(image[1:]) <= 256 else 16
    channels = (8 if image[0] == 1 else 10) * (1 if patch == 4 else 2)
    while True:
        multiple = 4 if max(image[1:]) <= 16 * patch else 8  # so that the prior can halve the grid
        sides = [multiple * math.ceil(side / patch / multiple) for side in image[1:]]
        if channels * math.prod(sides) <= MAX_GRID:
            break
        patch += 8
    prior: dict[str, float]
    if rows < 500:
        net, prior = {"width": 32, "blocks": 1, "dropout": 0.2}, {"width": 16, "blocks": 0, "transforms": 1}
    elif rows < 5000:
        net, prior = {"width": 64, "dropout": 0.1}, {"width": 48, "dropout": 0.1}
    else:
        net, prior = {}, {}
    return {"latent": (channels, *sides), "prior": ("pyramid", prior), "net": ("conv", net)}


def _for_table(columns: int, rows: int) -> dict[str, Any]:
    options = {"width": 32, "blocks": 1, "dropout": 0.2, "z_gain": 4.0} if rows < 1500 else {}
    latent = min(columns, 8) if columns <= 64 else 32
    return {"shape": (columns,), "prior": "mixture", "decoder": ("table", options), "latent": latent, "missing": True}
