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
from .graphs import sketched

SLIDERS, POINTS, COLOURS, COLUMNS, LINES = 64, 3000, 60, 200, 24  #: the most of each
OF_A_CLASS = 12  #: the fewest draws that a class has of its own


def describe(vae: VAE, data: Any, class_names: Sequence[str] | None) -> dict[str, Any]:
    schema, takes_y = vae.schema, "decoder" in vae.config.conditioned
    own_draws = bool(vae.classes) and takes_y and "prior" in vae.config.conditioned
    shifts = vae.latent > SLIDERS or vae.config.stepwise
    count = max(48 if shifts else 500, OF_A_CLASS * (vae.classes - len(schema.unseen_labels)) * own_draws)
    contexts = Tracer(vae).open(data, scored=False).head(count).y if vae.context and data is not None else None
    y = schema.typical_y(count, central_context(vae) if contexts is None else contexts)
    draws = verbs.prior_draws(vae, count, y).float()
    decoded = torch.stack(list(verbs.decode(vae, draws, y)))
    names = [str(schema.label(k) if class_names is None else class_names[k]) for k in range(vae.classes)]
    found: dict[str, Any] = {
        "shape": vae.shape,
        "limits": plot.limits(decoded),
        "columns": None if schema.ragged or (plot.is_image(vae.shape) and schema.has_pictures) else _columns(schema),
        "lines": _lines(schema, decoded) if schema.ragged and vae.shape[1] <= LINES else None,
        "shifts": shifts,
        "draws": _listed(draws - sketched(vae, draws, None if y is None else schema.one_hot(y, draws.dtype))),
        "drawClasses": y.tolist() if y is not None and own_draws else None,
        "classes": [{"name": name, "seen": k not in schema.unseen_labels} for k, name in enumerate(names * takes_y)],
        "context": _context_fields(schema, y) if y is not None and vae.context and takes_y else [],
        "map": None,
    }
    if shifts and (vae.config.grid or vae.config.stepwise):
        return found | _shared_sliders(vae, draws)

    rows = Batch(torch.stack(list(verbs.decode(vae, draws, y, sample=True))), y) if data is None else data
    z, labels = embedded(vae, rows, None, POINTS)
    found |= _latent_sliders(z.float(), draws, shifts)
    if found["columns"]:
        found["hint"] += " The values are typical ones for that point, and vary less than real rows or samples do."
    if vae.latent == 2:
        found["map"] = {"points": _listed(z), "legend": [], "note": ""}
        if found["classes"] and labels is not None:
            found["map"]["classes"] = (labels if data is None else take(schema.y_array(labels))).tolist()
        elif labels is not None:
            found["map"] |= _legend(labels, names if data is None and names else class_names)
    return found


def _shared_sliders(vae: VAE, draws: Tensor) -> dict[str, Any]:
    """Sliders that shift a draw of very many latents."""
    config, places = vae.config, torch.arange(draws.shape[1])
    if config.stepwise:
        name, groups, what = "z", places.reshape(-1, vae.latent).T, "one latent at every step"
    elif config.outline:
        name, groups, what = "outline ", places[-config.outline :, None], "one of those for the picture as a whole"
    else:
        name, groups, what = "channel ", places.reshape(config.grid[0], -1), "one channel of their grid"
    sliders = []
    for k, group in enumerate(groups[:SLIDERS].tolist()):
        reach, stride = 2 * float(draws[:, group].std()), vae.latent if config.stepwise else 1
        sliders.append(_slider(f"{name}{k}", group[0], -reach, reach, 0) | {"count": len(group), "stride": stride})
    return {
        "hint": f"The numbered draw sets all {len(places):,} latents. Each slider shifts {what}.",
        "sliders": sliders,
    }


def _lines(schema: Schema, series: Tensor) -> list[dict[str, Any]]:
    ends = zip(series.amin((0, 1)).tolist(), series.amax((0, 1)).tolist(), strict=True)
    return [{"name": schema.domain.display(k).name, "low": low, "high": high} for k, (low, high) in enumerate(ends)]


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
    return {"hint": hint, "sliders": [_slider("XY"[k] if latent == 2 else f"z{k}", k, *ends[k]) for k in ranked]}


def _slider(name: str, first: int, low: float, high: float, start: float) -> dict[str, Any]:
    """It moves the latent at `first`, in 300 steps or more."""
    span = high - low or 1
    digits = max(0, -math.floor(math.log10(span / 300)))
    low, high, start = (round(value, digits) for value in (low - span / 20, high + span / 20, start))
    reach = {"min": low, "max": high, "start": start, "digits": digits}
    return {"name": name, "first": first, "count": 1, "stride": 1, **reach}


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
