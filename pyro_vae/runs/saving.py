"""A model's file: its weights, and the arguments that rebuild it."""

from dataclasses import asdict
from typing import Any, TypeVar

import torch

from .. import files
from ..data.layout import describe_layout
from ..files import PathLike
from ..limits import allowance
from ..model import Model
from ..parts.contract import KINDS
from ..runtime import CPU, callers_device, first_tensor, seeded, setting, turn
from ..training import learning
from . import migrations

PLUGS = (*KINDS, "net")
DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16)}
M = TypeVar("M", bound=Model)


def describe(model: Model) -> dict[str, Any]:
    """How the model was built, as JSON."""
    config = asdict(model.config)
    config["latent"] = config.pop("grid") or config["latent"]
    subclass = {
        "constructor": config.pop("constructor"),
        "stated_by": type(model).__name__ if model.overrides_statement() else None,
    }
    settings = {name: getattr(model.schema, name) for name in ("shape", "classes", "context", "missing")}
    settings["classes"] = model.schema.class_names or model.schema.classes
    settings["layout"] = describe_layout(model.schema.layout)
    return {"arguments": config | settings, "dtype": str(first_tensor(model).dtype), **subclass}


def encode(model: Model) -> bytes:
    with turn:  # not halfway through another thread's step
        return files.encode("model", model.state_dict(), describe(model) | {"learned": learning.get_record(model)})


def load(cls: type[M], path: PathLike, given: dict[str, Any]) -> M:
    tensors, content = files.read("model", path)
    if (unknown := given.keys() - PLUGS) and cls.__init__ is Model.__init__:
        raise TypeError(f"load takes the parts {', '.join(PLUGS)}, not {', '.join(sorted(unknown))}")
    held = sum(tensor.numel() for tensor in tensors.values())
    try:
        content = migrations.model(content)
        # Building draws weights that are then replaced: that must not move the caller's generator.
        with seeded(0), setting(callers_device, CPU), allowance(held + 10**5, "what the file holds"):
            model = _build(cls, content, given).to(DTYPES[content["dtype"]])
        model.load_state_dict(tensors)
        learning.set_record(model, content["learned"])
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: its contents do not fit these parts ({error})") from error
    return model


def _build(cls: type[M], content: dict[str, Any], given: dict[str, Any]) -> M:
    if (name := content["stated_by"]) and not cls.overrides_statement():
        raise ValueError(f"it holds a {name}, which has a model or guide of its own: use {name}.load(path)")
    saved = content["arguments"]
    own = None if cls.__init__ is Model.__init__ else content["constructor"]
    modules = [kind for kind in PLUGS if "given" in saved[kind] and kind not in given]
    arguments = {key: value for key, value in saved.items() if key not in PLUGS}
    arguments |= {kind: _spec(saved[kind]) for kind in PLUGS if "given" not in saved[kind]}
    arguments |= {kind: given[kind] for kind in PLUGS if kind in given}

    call = arguments | given
    lacking = [key for key in own["given"] if key not in call] if own else modules
    if own:  # a subclass's `__init__` gets its own arguments again, and may build the modules that it passes on
        call = {key: files.unpack(value, {}) for key, value in own["arguments"].items()} | {
            key: value for key, value in call.items() if key in own["given"] or (key in given and key not in PLUGS)
        }
    if not lacking:
        model = cls.__new__(cls)
        vars(model)["_saved_arguments"] = arguments
        model.__init__(**call)  # type: ignore[misc]
        if not (lacking := [kind for kind in modules if getattr(model.config, kind) != saved[kind]]):
            return model
    key = lacking[0]
    label = f" ({saved[key]['given']})" if key in modules else ""
    raise ValueError(
        f"its {key}{label} was given as a module, as a factory or with options that are not plain values, "
        f"so pass it again: {cls.__name__}.load(path, {key}=...)"
    )


def _spec(described: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    return str(described["name"]), {key: files.unpack(value, {}) for key, value in described["options"].items()}
