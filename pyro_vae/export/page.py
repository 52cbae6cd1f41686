"""One HTML file in which a reader moves through the latent space."""

import base64
import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import files, plot
from ..data import Batch
from ..inference import verbs
from ..inference.tracer import Tracer
from ..plot.charts import embedded
from ..runtime import first_tensor, seeded
from ..vae import VAE
from .graphs import graph

RUNTIME_VERSION = "1.31.1"
CDN = f"https://cdn.jsdelivr.net/npm/onnxruntime-web@{RUNTIME_VERSION}/dist/"
RUNTIME_FILES = {
    "script": "ort.wasm.min.js",
    "mjs": "ort-wasm-simd-threaded.mjs",
    "wasm": "ort-wasm-simd-threaded.wasm",
}
SLIDERS, POINTS, DRAWS = 8, 3000, 500


def explorer(
    vae: VAE,
    path: files.PathLike,
    data: Any = None,
    *,
    title: str = "Latent space explorer",
    class_names: Sequence[str] | None = None,
    runtime: files.PathLike | None = None,
) -> Path:
    """Write a page that opens from disk, with the decoder inside, and runs it on ONNX Runtime Web.

    Args:
        vae: The model.
        path: The file to write.
        data: Rows, perhaps with labels, for the map and to rank the latents. The page holds their
            embeddings and labels, not the rows. Without them it uses the model's own samples.
        title: The page's heading.
        class_names: A name for each integer label.
        runtime: A local copy of the npm package `onnxruntime-web`, to put inside the page (20 MB), which
            then needs no network. By default the page loads a pinned version from a CDN.
    """
    if class_names is not None and len(class_names) < vae.classes:
        raise ValueError(f"class_names has {len(class_names)} names, but the model has {vae.classes} classes")
    if class_names is None and vae.schema.class_names and data is None:  # the labels are then positions
        class_names = [str(name) for name in vae.schema.class_names]
    model = graph(vae, "decoder")
    with seeded(0, first_tensor(vae).device):
        contexts = Tracer(vae).open(data, scored=False).head(DRAWS).y if vae.context and data is not None else None
        y = vae.schema.typical_y(DRAWS, contexts)
        samples, draws = verbs.decode(vae, DRAWS, y), verbs.prior_draws(vae, DRAWS, y)
        z, labels = embedded(vae, Batch(samples, y) if data is None else data, None, POINTS)

    legend, codes = _legend(labels, class_names)
    both = torch.cat([z, draws]).float()
    low, high = both.quantile(torch.tensor([0.001, 0.999]), 0)
    active = z.var(0, correction=0).argsort(descending=True)[:SLIDERS].tolist()
    takes_y = "decoder" in vae.config.conditioned
    settings = {
        "title": str(title),
        "shape": vae.shape,
        "image": plot.is_image(vae.shape),
        "limits": plot.limits(samples),
        "columns": vae.columns and list(map(str, vae.columns)),
        "sliders": list(range(vae.latent)) if vae.latent <= 2 else active,
        "low": _rounded(low - (high - low) / 20),
        "high": _rounded(high + (high - low) / 20),
        "start": _rounded(z.median(0).values),
        "draws": _rounded(draws),
        "points": _rounded(z) if vae.latent == 2 else None,
        "legend": legend,
        "codes": codes,
        "classes": [
            str(vae.schema.label(k) if class_names is None else class_names[k]) for k in range(vae.classes * takes_y)
        ],
        "context": y.median(0).values.tolist() if vae.context and takes_y and y is not None else [],
        "model": base64.b64encode(model).decode(),
        "runtime": _runtime(runtime),
    }
    # Inside a script element only "<" can end the text, and the page shows each string as text content.
    text = json.dumps(settings, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    template = resources.files(__package__).joinpath("explorer.html").read_text("utf-8")
    return files.write(path, template.replace("{{settings}}", text).encode())


def _legend(labels: np.ndarray | None, class_names: Sequence[str] | None) -> tuple[list[str], list[int] | None]:
    if labels is None:
        return [], None
    values, codes = np.unique(labels if labels.dtype.kind in "biuf" else labels.astype(str), return_inverse=True)
    if len(values) > 20:
        return [], None
    if labels.dtype.kind == "f" and (values % 1 == 0).all():
        values = values.astype(int)
    if class_names is None or values.dtype.kind not in "iu":
        return [str(value) for value in values], codes.tolist()
    if values.min() < 0 or values.max() >= len(class_names):
        raise ValueError(f"class_names has {len(class_names)} names for labels from {values.min()} to {values.max()}")
    return [str(class_names[value]) for value in values], codes.tolist()


def _runtime(folder: files.PathLike | None) -> dict[str, str]:
    """Where the page finds each file of the runtime. A page opened from disk may not fetch its neighbours."""
    if folder is None:
        return {key: CDN + name for key, name in RUNTIME_FILES.items()}
    folder = Path(folder).expanduser()
    folder = folder / "dist" if (folder / "dist").is_dir() else folder
    return {
        key: "base64:" + base64.b64encode((folder / name).read_bytes()).decode() for key, name in RUNTIME_FILES.items()
    }


def _rounded(values: Tensor) -> list[Any]:
    return values.double().round(decimals=3).tolist()
