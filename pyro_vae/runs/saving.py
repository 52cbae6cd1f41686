"""A model's file: its weights, and the arguments that rebuild it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..files import storage
from ..files.storage import PathLike
from ..limits import allowance
from ..parts import contract as parts
from ..runtime import first_tensor, seeded

if TYPE_CHECKING:
    from ..vae import VAE

PLUGS = (*parts.KINDS, "net")
DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16)}


def describe(vae: "VAE") -> dict[str, Any]:
    """All but the weights, as JSON."""
    return {
        "arguments": vae._arguments,
        "dtype": str(first_tensor(vae).dtype),
        "columns": vae._schema.columns,
        "initialized": [kind for kind in parts.KINDS if not parts.is_new(vae.get_submodule(kind))],
    }


def save(vae: "VAE", path: PathLike) -> Path:
    return storage.write(path, storage.encode("model", vae.state_dict(), describe(vae)))


def load(cls: "type[VAE]", path: PathLike, given: dict[str, Any]) -> "VAE":
    if unknown := given.keys() - PLUGS:
        raise TypeError(f"load takes the parts {', '.join(PLUGS)}, not {', '.join(sorted(unknown))}")
    tensors, content = storage.read("model", path)
    held = sum(tensor.numel() for tensor in tensors.values())
    try:
        arguments = dict(content["arguments"])
        for kind in PLUGS:
            arguments[kind] = given[kind] if kind in given else _spec(kind, arguments[kind])
        # Building draws weights that are then replaced: that must not move the caller's generator.
        with seeded(0), allowance(held + 10**5, "what the file holds"):
            vae = cls(**arguments).to(DTYPES[content["dtype"]])
        vae.load_state_dict(tensors)
        vae._remember(content["columns"])
        for kind in parts.KINDS:
            parts.mark(vae.get_submodule(kind), new=kind not in content["initialized"])
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: its contents do not fit these parts ({error})") from error
    return vae


def _spec(kind: str, described: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    if "given" in described:
        raise ValueError(
            f"its {kind} ({described['given']}) was given as a module, as a factory or with options that are "
            f"not plain values, so pass it again: VAE.load(path, {kind}=...)"
        )
    return str(described["name"]), {key: storage.unpack(value, {}) for key, value in described["options"].items()}
