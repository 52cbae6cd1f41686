"""One HTML file in which a reader moves through the latent space."""

import base64
import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from .. import files
from ..runtime import cpu_by_default, first_tensor, running, seeded
from ..vae import VAE
from .controls import describe
from .graphs import graph

RUNTIME_VERSION = "1.31.1"
CDN = f"https://cdn.jsdelivr.net/npm/onnxruntime-web@{RUNTIME_VERSION}/dist/"
RUNTIME_FILES = {
    "script": "ort.wasm.min.js",
    "mjs": "ort-wasm-simd-threaded.mjs",
    "wasm": "ort-wasm-simd-threaded.wasm",
}


@cpu_by_default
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
        data: Rows, perhaps with labels, for the map and to rank the latents. A map holds their
            embeddings and labels, not the rows. Without them it uses the model's own samples.
        title: The page's heading.
        class_names: A name for each integer label.
        runtime: A local copy of the npm package `onnxruntime-web`, to put inside the page (20 MB), which
            then needs no network. By default the page loads a pinned version from a CDN.
    """
    if vae.classes and vae.context:
        raise ValueError("the explorer cannot show a model with both classes and a context")
    if class_names is not None and len(class_names) < vae.classes:
        raise ValueError(f"class_names has {len(class_names)} names, but the model has {vae.classes} classes")
    model = graph(vae, "decoder", sketches=True)
    with seeded(0, first_tensor(vae).device), running(vae):
        settings = describe(vae, data, class_names)
    settings |= {"title": str(title), "model": base64.b64encode(model).decode(), "runtime": _runtime(runtime)}
    # Inside a script element only "<" can end the text, and the page shows each string as text content.
    text = json.dumps(settings, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    page, script = (
        resources.files(__package__).joinpath(f"explorer.{kind}").read_text("utf-8") for kind in ("html", "js")
    )
    return files.write(path, page.replace("{{script}}", script).replace("{{settings}}", text).encode())


def _runtime(folder: files.PathLike | None) -> dict[str, str]:
    """Where the page finds each file of the runtime. A page opened from disk may not fetch its neighbours."""
    if folder is None:
        return {key: CDN + name for key, name in RUNTIME_FILES.items()}
    folder = Path(folder).expanduser()
    folder = folder / "dist" if (folder / "dist").is_dir() else folder
    return {
        key: "base64:" + base64.b64encode((folder / name).read_bytes()).decode() for key, name in RUNTIME_FILES.items()
    }
