"""All that a run needs to go on, in one file, so that its pieces always belong to the same epoch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from .. import files
from ..training.holdout import TrainingData
from ..training.processes import Processes
from . import format_1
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
    return format_1.checkpoint(state, data) if content.get("format") == 1 else state


def compare(saved: dict[str, Any], found: dict[str, Any]) -> None:
    """Raise an error that lists how this call differs from the run that it would resume.

    Only what the saved run recorded is compared, so that a later release may record more.
    """
    if differences := list(_differences(saved, found)):
        raise ValueError(
            f"cannot resume, since this call differs from the saved run: {'; '.join(differences)}. "
            "Repeat the first call, or leave out resume to start a new run"
        )


def _differences(saved: Any, found: Any, name: str = "") -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(found, dict):
        for key, value in saved.items():
            yield from _differences(value, found.get(key), f"{name}.{key}".lstrip("."))
    elif saved != found:
        yield f"{name} was {saved} and is {found}"
