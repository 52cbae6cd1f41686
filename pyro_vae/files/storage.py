"""Files that are whole or absent, and the safetensors container of saved models and checkpoints."""

import json
import os
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

FORMAT = 1
PathLike: TypeAlias = str | os.PathLike[str]


def write(path: PathLike, content: bytes) -> Path:
    """Write under a temporary name and then rename, so that a failure leaves the old file as it was."""
    path = Path(path).expanduser()
    target = path.resolve()  # through a symbolic link, not over it
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary.unlink(missing_ok=True)
    return path


def sweep(folder: Path) -> None:
    """Remove the temporary files of writes that were killed."""
    for leftover in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        leftover.unlink()


def pack(value: Any, tensors: dict[str, Tensor] | None = None) -> Any:
    """JSON for nested Python values. An array is a tuple, and an object's one key names another type.

    Tensors are moved into `tensors`, and refused if there is none.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor) and tensors is not None:
        name = str(len(tensors))
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": pack(tuple(value.items()), tensors)}
    if isinstance(value, (tuple, list)):
        items = [pack(item, tensors) for item in value]
        return items if isinstance(value, tuple) else {"list": items}
    raise TypeError(f"a {type(value).__name__} cannot be saved without pickle")


def unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of `pack`."""
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"dict": items}:
            return dict(unpack(items, tensors))
        case {"list": items}:
            return list(unpack(items, tensors))
        case list():
            return tuple(unpack(item, tensors) for item in value)
    return value


def encode(kind: str, tensors: Mapping[str, Tensor], content: Mapping[str, Any]) -> bytes:
    """A safetensors file that holds `tensors`, with `content` as JSON in its metadata."""
    # The copy unties shared weights, which safetensors refuses.
    tensors = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    text = json.dumps({"format": FORMAT, "kind": kind, **content})
    return safetensors.torch.save(tensors, {"pyro_vae": text, "crc32": _checksum(text, tensors)})


def read(kind: str, path: PathLike) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the content that `encode` was given."""
    path = Path(path).expanduser()
    with path.open("rb") as file:  # a missing file or a folder raises its usual OSError
        start = file.read(9)
    try:
        with safetensors.safe_open(path, "pt") as opened:
            metadata = opened.metadata() or {}
            content = _content(kind, metadata)
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        if metadata.get("crc32") != _checksum(metadata["pyro_vae"], tensors):
            raise ValueError("it is damaged: its checksum does not match")
    except safetensors.SafetensorError as error:
        pickled = start.startswith((b"PK\x03\x04", b"\x80")) and not start.endswith(b"{")
        cause = (
            "it is a pickle or torch.save file, and those are never opened"
            if pickled
            else f"it is truncated, damaged or not a safetensors file ({error})"
        )
        raise ValueError(f"cannot load {path}: {cause}") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    return tensors, content


def _content(kind: str, metadata: Mapping[str, str]) -> dict[str, Any]:
    if "pyro_vae" not in metadata:
        raise ValueError("it is a safetensors file that pyro_vae did not write")
    try:
        content = json.loads(metadata["pyro_vae"])
        newer, found = content["format"] > FORMAT, content["kind"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError("its metadata is damaged") from None
    if newer:
        raise ValueError(f"it has format {content['format']}, newer than this version's {FORMAT}: upgrade pyro_vae")
    if found != kind:
        raise ValueError(f"it holds a {found}, not a {kind}")
    return content


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
