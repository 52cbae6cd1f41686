"""Brings models and runs of earlier formats to the present one. They open in every release."""

import json
import math
import zlib
from contextlib import ExitStack
from typing import Any

import torch

from ..model import Model
from ..parts.contract import BESIDE_PRIOR, KINDS
from ..parts.past import TRAINED
from ..registry import spec_of
from ..runtime import seeded
from ..training.holdout import HeldOut, TrainingData


def model(content: dict[str, Any]) -> dict[str, Any]:
    """The metadata of a model's file in today's form."""
    if content["format"] < 2:
        learned = _learned(content["columns"], content["initialized"])
        content |= {"constructor": None, "stated_by": None, "learned": learned}
    if content["format"] < 3:
        content["additions"] = []
        content["arguments"] = {"conditioned": list(BESIDE_PRIOR), "layout": None} | content["arguments"]
        _upgrade_format_2(content["arguments"], content["learned"])
        if (decoder := content["arguments"]["decoder"]).get("name") == "categorical":
            # Above 16 levels it was made for amounts, and such a model goes on giving their means.
            decoder["options"]["ordered"] = decoder["options"]["levels"] > 16
    return content


def checkpoint(state: dict[str, Any], version: int, data: TrainingData) -> dict[str, Any]:
    """A checkpoint in today's form."""
    if version < 2:
        state = _checkpoint_of_format_1(state, data)
    if version < 3:
        _upgrade_format_2(state["config"]["model"]["arguments"], state["learned"])
        state |= {"named_losses": {}, "guesses": None}
    return state


def _upgrade_format_2(arguments: dict[str, Any], learned: dict[str, Any]) -> None:
    """It called a layout by its class, and knew of a part only the rows that had set its scales."""
    if layout := arguments.get("layout"):
        name = {"Table": "table", "Images": "images", "Genes": "counts"}.get(kind := layout.pop("kind"), kind)
        arguments["layout"] = {"domain": name, "found": layout}
    learned["label_shares"] = []
    rows = learned.pop("initialized_from_rows")
    learned["parts"] = {kind: {"rows": rows[kind], "trained_by_pyro": False} for kind in KINDS}


def keep_choices(model: Model, saved: dict[str, Any], undo: ExitStack) -> None:
    """Give a model that is to resume a run what `from_data` chose for that run, where the caller has stated nothing."""
    stated, config = model.stated, model.config
    now = {kind: getattr(config, kind) for kind in (*KINDS, "net")}
    if stated is None or config.constructor or any("given" in now[kind] or "given" in saved[kind] for kind in now):
        return
    kept = {}
    for kind, part in now.items():
        own = {key: part["options"][key] for key in stated.get(kind, ())}
        is_other = kind in stated and part["name"] != saved[kind]["name"]
        kept[kind] = part if is_other else saved[kind] | {"options": saved[kind]["options"] | own}
    latent = config.as_latent
    kept_latent = latent if "latent" in stated else saved["latent"]
    if kept == now and json.dumps(kept_latent) == json.dumps(latent):
        return
    specs = {kind: spec_of(part) for kind, part in kept.items()}
    for name in (*KINDS, "config", "specs", "latent", "site_parameters", "untrained_rows"):
        undo.callback(setattr, model, name, getattr(model, name))
    with seeded(0):
        model.reassemble(specs | {"latent": kept_latent, "conditioned": None if model.specs else config.conditioned})


def keep_conditioning(model: Model, saved: dict[str, Any], undo: ExitStack) -> None:
    """Give a model that is to resume a run the unconditioned prior which the default gave that run before format 3."""
    if (
        model.specs
        and "prior" in model.config.conditioned
        and tuple(saved.get("conditioned", BESIDE_PRIOR)) == BESIDE_PRIOR
    ):
        for name in ("prior", "config", "specs"):
            undo.callback(setattr, model, name, getattr(model, name))
        with seeded(0):
            model.replace_prior(model.specs["prior"], BESIDE_PRIOR)


def _learned(columns: dict[str, list[str]], initialized: Any) -> dict[str, Any]:
    return {
        "columns": columns.get("x"),
        "context_columns": columns.get("y"),
        "unseen_labels": [],
        "empty_cells": [],
        "initialized_from_rows": {kind: TRAINED if kind in initialized else 0 for kind in KINDS},
        "untrained_rows": {},
    }


def _checkpoint_of_format_1(state: dict[str, Any], data: TrainingData) -> dict[str, Any]:
    """It did not list the rows that it set aside, so they are drawn again as it did."""
    config = state["config"]
    old, total, val = config["data"], len(data.rows), data.val_count
    stop = total - val - old["rows"]
    val_rows = (val or stop) if data.val is None else len(data.val)
    same = stop in (0, min(500, max(4, round(0.12 * (total - val))))) and val_rows == old["val_rows"]
    if same:
        with seeded(state["seed"]):
            rest, aside = torch.arange(total), []
            for count in (val, stop):
                order = torch.randperm(len(rest)) if count else torch.arange(len(rest))
                aside.append(rest[order[:count]])
                rest = rest[order[count:].sort().values]
            sampled = torch.randperm(len(rest))[: max(256, 2**22 // math.prod(data.rows.schema.shape))]
            x = next(data.rows.subset(rest[sampled.sort().values[:256]]).read(256)).x
        same = old["checksum"] in (None, zlib.crc32(x.cpu().double().nan_to_num().numpy().tobytes()))
    if not same:
        raise ValueError(
            f"cannot resume, since the data or val differs from the saved run's, which trained on {old['rows']} rows "
            f"and validated on {old['val_rows']}. Repeat the first call, or leave out resume to start a new run"
        )
    arguments = dict(config["model"])
    dtype, columns = arguments.pop("dtype"), arguments.pop("columns")
    return state | {
        "config": config | {"model": {"arguments": arguments, "dtype": dtype}, "data": {}, "stated": []},
        "held_out": HeldOut(aside[0], aside[1]),
        "learned": _learned(columns, KINDS),
        "finished": len(state["history"]) >= config["training"]["epochs"] and state["best"] is None,
    }
