"""The safetensors container of saved models and checkpoints."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .writing import PathLike

FORMAT = 3


def encode(kind: str, tensors: Mapping[str, Tensor], content: Mapping[str, Any]) -> bytes:
    """A safetensors file that holds `tensors`, with `content` as JSON in its metadata."""
    # The copy unties shared weights, which safetensors refuses.
    tensors = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    text = json.dumps({"format": FORMAT, "kind": kind, **content})
    return safetensors.torch.save(tensors, {"pyro_vae": text, "crc32": checksum(tensors, text)})


def read(kind: str, path: PathLike) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the content that `encode` was given."""
    path = Path(path).expanduser()
    with path.open("rb") as file:  # a missing file or a folder raises its usual OSError
        start = file.read(9)
    try:
        with safetensors.safe_open(path, "pt") as opened:
            metadata = opened.metadata() or {}
            content = _content(kind, metadata)
            # Uncopied, they would keep the file mapped, and Windows cannot replace a file that is.
            tensors = {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
        if metadata.get("crc32") != checksum(tensors, metadata["pyro_vae"]):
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
    except ValueError, KeyError, TypeError, RecursionError:
        raise ValueError("its metadata is damaged") from None
    if newer:
        raise ValueError(f"it has format {content['format']}, newer than this version's {FORMAT}: upgrade pyro_vae")
    if found != kind:
        raise ValueError(f"it holds a {found}, not a {kind}")
    return content


def checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    crc = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
