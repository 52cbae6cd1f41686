"""What the explorer shows of a model: its sliders, its map and its columns, as JSON for `explorer.js`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import plot
from ..data import Batch, Schema
from ..data.containers import take
from ..inference import verbs
from ..inference.anomalies import central_context
from ..inference.tracer import Tracer
from ..plot.charts import embedded
from ..vae import VAE

SLIDERS, POINTS, COLOURS, COLUMNS = 64, 3000, 60, 200  #: the most of each


def describe(vae: VAE, data: Any, class_names: Sequence[str] | None) -> dict[str, Any]:
    schema, takes_y = vae.schema, "decoder" in vae.config.conditioned
    shifts = vae.latent > SLIDERS
    count = 48 if shifts else 500
    contexts = Tracer(vae).open(data, scored=False).head(count).y if vae.context and data is not None else None
    y = schema.typical_y(count, central_context(vae) if contexts is None else contexts)
    draws = verbs.prior_draws(vae, count, y).float()
    names = [str(schema.label(k) if class_names is None else class_names[k]) for k in range(vae.classes)]
    found: dict[str, Any] = {
        "shape": vae.shape,
        "limits": plot.limits(verbs.decode(vae, draws, y)),
        "columns": None if plot.is_image(vae.shape) and schema.has_pictures else _columns(schema),
        "shifts": shifts,
        "draws": _listed(draws),
        "drawClasses": y.tolist() if y is not None and vae.classes and takes_y else None,
        "classIsInLatents": "prior" in vae.config.conditioned,
        "classes": [{"name": name, "seen": k not in schema.unseen_labels} for k, name in enumerate(names * takes_y)],
        "context": _context_fields(schema, y) if y is not None and vae.context and takes_y else [],
        "map": None,
    }
    if shifts and vae.config.grid:
        hint = f"The numbered draw sets all {vae.latent:,} latents. Each slider shifts one channel of their grid."
        channels = draws.reshape(count, vae.config.grid[0], -1)
        spreads, cells = channels.transpose(0, 1).flatten(1).std(1)[:SLIDERS], channels.shape[2]
        sliders = [_slider(f"channel {k}", k * cells, cells, -2 * s, 2 * s, 0) for k, s in enumerate(spreads.tolist())]
        return found | {"hint": hint, "sliders": sliders}

    rows = Batch(verbs.decode(vae, draws, y, sample=True), y) if data is None else data
    z, labels = embedded(vae, rows, None, POINTS)
    found |= _latent_sliders(z.float(), draws, shifts)
    if vae.latent == 2:
        found["map"] = {"points": _listed(z), "legend": [], "note": ""}
        if found["classes"] and labels is not None:
            found["map"]["classes"] = (labels if data is None else take(schema.y_array(labels))).tolist()
        elif labels is not None:
            found["map"] |= _legend(labels, names if data is None and names else class_names)
    return found


def _latent_sliders(z: Tensor, draws: Tensor, shifts: bool) -> dict[str, Any]:
    """A slider for each latent, which reaches every draw and nearly every embedding."""
    reached = torch.cat([draws, z.quantile(torch.tensor([0.001, 0.999]), 0)])
    low, high, start, latent = reached.amin(0), reached.amax(0), z.median(0).values, z.shape[1]
    ranked = z.var(0, correction=0).argsort(descending=True)[:SLIDERS].tolist()
    if latent == 2:
        ranked, hint = [0, 1], "Drag over the map, or move the sliders."
    elif shifts:
        low, high, start = (low - high) / 2, (high - low) / 2, torch.zeros(latent)
        hint = f"The numbered draw sets all {latent:,} latents. The sliders shift the {SLIDERS} most active."
    else:
        hint = "There is a slider for each latent, the most active first."
    ends = torch.stack([low, high, start], 1).tolist()
    return {"hint": hint, "sliders": [_slider("XY"[k] if latent == 2 else f"z{k}", k, 1, *ends[k]) for k in ranked]}


def _slider(name: str, first: int, count: int, low: float, high: float, start: float) -> dict[str, Any]:
    """It moves `count` latents from the `first` on, in 300 steps or more."""
    span = high - low or 1
    digits = max(0, -math.floor(math.log10(span / 300)))
    low, high, start = (round(value, digits) for value in (low - span / 20, high + span / 20, start))
    return {"name": name, "first": first, "count": count, "min": low, "max": high, "start": start, "digits": digits}


def _context_fields(schema: Schema, y: Tensor) -> list[dict[str, Any]]:
    """Each starts at its median, to about a hundredth of its spread."""
    names = schema.context_columns or [f"Context {k + 1}" for k in range(schema.context)]
    fields = []
    for name, values in zip(names, y.double().T, strict=True):
        median = float(values.median())
        spread = float(values.std(correction=0)) or abs(median) or 1
        fields.append({"name": str(name), "start": round(median, 2 - math.floor(math.log10(spread)))})
    return fields


def _columns(schema: Schema) -> list[dict[str, Any]]:
    columns = []
    for k in range(min(COLUMNS, math.prod(schema.shape))):
        levels, is_time, suffix, _ = schema.domain.display(k)
        kind = "empty" if k in schema.empty_cells else "category" if levels else "datetime" if is_time else "real"
        name = str(schema.columns[k]) if schema.columns else f"column {k}"
        columns.append({"name": name, "kind": kind, "levels": levels, "suffix": suffix})
    return columns


def _legend(labels: np.ndarray, class_names: Sequence[str] | None) -> dict[str, Any]:
    values, codes = np.unique(labels if labels.dtype.kind in "biuf" else labels.astype(str), return_inverse=True)
    if len(values) > COLOURS:
        return {"note": f"The rows have {len(values):,} different labels, which are too many for colours."}
    if labels.dtype.kind == "f" and (values % 1 == 0).all():
        values = values.astype(int)
    if class_names is None or values.dtype.kind not in "iu":
        return {"legend": [str(value) for value in values], "codes": codes.tolist()}
    if values.min() < 0 or values.max() >= len(class_names):
        raise ValueError(f"class_names has {len(class_names)} names for labels from {values.min()} to {values.max()}")
    return {"legend": [str(class_names[value]) for value in values], "codes": codes.tolist()}


def _listed(values: Tensor) -> list[Any]:
    return values.double().round(decimals=4).tolist()
