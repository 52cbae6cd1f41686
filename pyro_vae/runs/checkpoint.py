"""All that a run needs to go on, in one file, so that its pieces always belong to the same epoch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ..files import storage
from ..training.processes import Processes
from .folder import CHECKPOINT

#: These follow from the machine or from the other settings, and may change between the sittings of a run.
_FREE = ("bf16", "captured", "device", "processes", "torch")


def save(folder: Path, state: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}
    content = {"state": storage.pack(state, tensors)}
    storage.write(folder / CHECKPOINT, storage.encode("checkpoint", tensors, content))


def load(folder: Path | None, processes: Processes) -> dict[str, Any] | None:
    """The state in the leader's folder, if there is one."""
    tensors: dict[str, Tensor] = {}
    content: dict[str, Any] = {"state": None}
    if folder is not None and (folder / CHECKPOINT).exists():
        tensors, content = storage.read("checkpoint", folder / CHECKPOINT)
    if processes.size > 1:
        tensors = safetensors.torch.load(processes.content(safetensors.torch.save(tensors)))
        content = json.loads(processes.content(json.dumps(content).encode()))
    return storage.unpack(content["state"], tensors)


def compare(saved: dict[str, Any], config: dict[str, Any]) -> None:
    """Raise an error that lists how this call differs from the run that it would resume."""
    if differences := list(_differences(saved, config)):
        raise ValueError(
            f"cannot resume, since this call differs from the saved run: {'; '.join(differences)}. "
            "Repeat the first call, or leave out resume to start a new run"
        )


def _differences(saved: Any, found: Any, name: str = "") -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(found, dict):
        for key in {**saved, **found}:
            if key not in _FREE:
                yield from _differences(saved.get(key), found.get(key), f"{name}.{key}".lstrip("."))
    elif saved != found:
        yield f"{name} was {saved} and is {found}"
