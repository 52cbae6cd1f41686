"""All that a run needs to go on, in one file, so that its pieces always belong to the same epoch."""

import json
from collections.abc import Iterator
from pathlib import Path
from textwrap import shorten
from typing import Any

import safetensors.torch
from torch import Tensor

from .. import files
from ..training.holdout import TrainingData
from ..training.processes import Processes
from . import migrations
from .folder import CHECKPOINT


def encode(state: dict[str, Any]) -> bytes:
    tensors: dict[str, Tensor] = {}
    content = {"state": files.pack(state, tensors)}
    return files.encode("checkpoint", tensors, content)


def load(folder: Path | None, processes: Processes, data: TrainingData) -> dict[str, Any] | None:
    """The state in the leader's folder, if there is one."""
    tensors: dict[str, Tensor] = {}
    content: dict[str, Any] = {"state": None}
    if folder is not None and (folder / CHECKPOINT).exists():
        tensors, content = files.read("checkpoint", folder / CHECKPOINT)
    if processes.size > 1:
        tensors = safetensors.torch.load(processes.content(safetensors.torch.save(tensors)))
        content = json.loads(processes.content(json.dumps(content).encode()))
    state = files.unpack(content["state"], tensors)
    return state and migrations.checkpoint(state, content["format"], data)


def compare(saved: dict[str, Any], found: dict[str, Any]) -> None:
    """Raise an error that lists how this call differs from the run that it would resume.

    Only what the saved run recorded is compared, so that a later release may record more.
    """
    if differences := list(_differences(saved, found)):
        listed = "; ".join(differences[:6]) + (f"; and {len(differences) - 6:,} more" if len(differences) > 6 else "")
        raise ValueError(
            f"cannot resume, since this call differs from the saved run: {listed}. "
            "Repeat the first call, or leave out resume to start a new run"
        )


def _differences(saved: Any, found: Any, name: str = "") -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(found, dict):
        for key, value in saved.items():
            yield from _differences(value, found.get(key), f"{name}.{key}".lstrip("."))
    elif saved == found:
        return
    elif isinstance(saved, list) and isinstance(found, list) and len(saved) == len(found):
        for k, pair in enumerate(zip(saved, found, strict=True)):
            label = pair[0].get("name", k) if isinstance(pair[0], dict) else k
            yield from _differences(*pair, f"{name}[{label!r}]")
    else:
        yield f"{name} was {shorten(str(saved), 100)} and is {shorten(str(found), 100)}"
