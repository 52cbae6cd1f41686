"""A model's file: its weights, and the arguments that rebuild it."""

import inspect
import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from .. import files
from ..data import Schema
from ..data.domain import as_layout, describe_layout
from ..files import PathLike
from ..limits import allowance
from ..model import Model
from ..parts.contract import KINDS
from ..registry import spec_of
from ..runtime import CPU, callers_device, first_tensor, seeded, setting, signature, turn
from ..training import learning
from . import migrations

PLUGS = (*KINDS, "net")
SETTINGS = ("shape", "classes", "context", "missing", "layout")  #: the arguments that make the schema
DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16)}


def describe(model: Model) -> dict[str, Any]:
    """How the model was built, as JSON."""
    config = asdict(model.config)
    config["latent"] = model.config.as_latent
    del config["grid"], config["outline"], config["stepwise"]
    subclass = {
        "constructor": config.pop("constructor"),
        "stated_by": type(model).__name__ if model.overrides_statement() else None,
    }
    settings = {name: getattr(model.schema, name) for name in SETTINGS}
    settings["classes"] = model.schema.class_names or model.schema.classes
    settings["layout"] = describe_layout(model.schema.layout)
    return {
        "arguments": config | settings,
        "dtype": str(first_tensor(model).dtype),
        "additions": model.additions,
        **subclass,
    }


def encode(model: Model) -> bytes:
    with turn:  # not halfway through another thread's step
        return files.encode("model", model.state_dict(), describe(model) | {"learned": learning.get_record(model)})


def load[M: Model](cls: type[M], path: PathLike, given: dict[str, Any]) -> M:
    tensors, content = files.read("model", path)
    if (unknown := given.keys() - PLUGS) and cls.__init__ is Model.__init__:
        raise TypeError(f"load takes the parts {', '.join(PLUGS)}, not {', '.join(sorted(unknown))}")
    held = sum(tensor.numel() for tensor in tensors.values())
    try:
        content = migrations.model(content)
        # Building draws weights that are then replaced: that must not move the caller's generator.
        with seeded(0), setting(callers_device, CPU):
            model = _build_extended(cls, content, given, held).to(DTYPES[content["dtype"]])
        model.load_state_dict(tensors)
        learning.set_record(model, content["learned"])
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: its contents do not fit these parts ({error})") from error
    return model


def _build_extended[M: Model](cls: type[M], content: dict[str, Any], given: dict[str, Any], held: int) -> M:
    """The model as it was before any `extend`, and then with each addition."""
    stages = [*content["additions"], content["arguments"]]
    first = {key: stages[0][key] for key in ("classes", "context")}
    model = _build(cls, content | {"arguments": content["arguments"] | first}, given, held)
    with allowance(held, "what the file holds"):
        for before, after in pairwise(stages):
            model.add_conditions(after["classes"], after["context"], before["labels"])
    return model


def _build[M: Model](cls: type[M], content: dict[str, Any], given: dict[str, Any], held: int) -> M:
    """A model with the saved arguments, for a file that holds this many numbers."""
    if (name := content["stated_by"]) and not cls.overrides_statement():
        raise ValueError(f"it holds a {name}, which has a model or guide of its own: use {name}.load(path)")
    saved = content["arguments"]
    arguments: dict[str, Any] = {key: value for key, value in saved.items() if key not in PLUGS} | {
        "layout": as_layout(saved["layout"])
    }
    arguments |= {kind: spec_of(saved[kind]) for kind in PLUGS if "given" not in saved[kind]}
    arguments |= {kind: given[kind] for kind in PLUGS if kind in given}

    if cls.__init__ is Model.__init__:  # which refuses shapes that a saved model may have
        model = cls.__new__(cls)
        nn.Module.__init__(model)
        differing, constructor = set(saved), None
    else:
        call = _constructor_call(cls, content, arguments, given)
        with allowance(held + 10**7, "what the file holds"):  # it may build parts that are then replaced
            model = cls(**call)
            if _as_saved(model)["latent"] != saved["latent"] and _takes_latent(cls, call):
                model = cls(**call, latent=saved["latent"])  # a module among its *args had decided that
        # It may have built other parts than the saved model had, as after `with_prior` or a change of a default.
        built, constructor = _as_saved(model), content["constructor"]
        differing = {key for key in saved if built[key] != saved[key]} | (given.keys() & PLUGS) - call.keys()
        arguments = {kind: part for kind, part in model.parts.items() if kind not in differing} | arguments

    with allowance(held + 10**5, "what the file holds"):
        others = differing - {"prior", "conditioned"}
        if others or (differing and {*model.config.conditioned, "prior"} != {*saved["conditioned"], "prior"}):
            _require(cls, PLUGS, arguments, saved)
            model.assemble(arguments, Schema.checked(*(arguments[key] for key in SETTINGS)))
        elif differing:
            _require(cls, ["prior"], arguments, saved)
            model.replace_prior(arguments["prior"], tuple(saved["conditioned"]))
    model.config, model.specs = replace(model.config, constructor=constructor), None
    return model


def _as_saved(model: Model) -> dict[str, Any]:
    return json.loads(json.dumps(describe(model)["arguments"]))


def _constructor_call(
    cls: type, content: dict[str, Any], arguments: dict[str, Any], given: dict[str, Any]
) -> dict[str, Any]:
    """The keywords with which a subclass's `__init__` was first called or, if it had none then, those of `VAE`."""
    own, known = content["constructor"], arguments | given
    if own is None:
        return known
    _require(cls, own["given"], known, content["arguments"])
    plain = {key: files.unpack(value, {}) for key, value in own["arguments"].items()}
    return plain | {key: known[key] for key in [*own["given"], *(given.keys() - PLUGS)]}


def _takes_latent(cls: type, call: dict[str, Any]) -> bool:
    kinds = {parameter.kind for parameter in signature(cls).parameters.values()}
    return "latent" not in call and {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD} <= kinds


def _require(cls: type, keys: Iterable[str], known: dict[str, Any], saved: dict[str, Any]) -> None:
    for key in keys:
        if key not in known:
            label = f" ({saved[key]['given']})" if key in PLUGS else ""
            raise ValueError(
                f"its {key}{label} was given as a module, as a factory or with options that are not plain values, "
                f"so pass it again: {cls.__name__}.load(path, {key}=...)"
            )
