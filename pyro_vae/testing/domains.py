"""The one conformance test of a domain."""

import json
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import plot
from ..data import Batch
from ..data.domain import as_layout, describe_layout
from ..data.ragged import resized
from ..inference.structure import structure_of
from ..inference.tracer import Tracer
from ..parts.contract import KINDS
from ..runtime import cpu_by_default, seeded
from ..vae import VAE
from .density import require
from .parts import stage

ROWS = 8  #: the verbs are tried on so many


@cpu_by_default
def check_domain(data: Any, **arguments: Any) -> None:
    """Build a model of this data, train it for two epochs on the CPU, and check every verb.

    Rows must come back as they went in, what a verb gives must be readable again, and a saved model must do the same.

    Args:
        data: Some dozens of rows, in the container that the domain takes. Include some with holes, if it allows them.
        arguments: Those of `VAE.from_data`, such as `domain`.
    """
    with seeded(0), tempfile.TemporaryDirectory() as folder:
        with stage("domain", "cannot build a model"):
            vae = VAE.from_data(data, **arguments).cpu()
            whole = _read(vae, data)
        with stage("domain", "does not survive saving; give it plain attributes, or describe and rebuild"):
            described = json.loads(json.dumps(describe_layout(vae.schema.layout)))
            require(json.loads(json.dumps(describe_layout(as_layout(described)))) == described, "it comes back changed")
        some = whole.pick(slice(ROWS))
        with stage("domain", "does not restore what it reads"):
            _require_same(vae.schema.to_tensor(vae.schema.restore(whole.x, data)), whole.x, "given the data")
            _require_same(vae.schema.to_tensor(vae.schema.restore(some.x)), some.x, "as new rows")
        with stage("domain", "cannot be trained"):
            history = vae.fit(data, epochs=2, device="cpu", run_dir=folder, progress=False)
            require(math.isfinite(history.train_loss[-1]) and vae.loss(*some).isfinite(), "its loss is not finite")
        _check_verbs(vae, some)
        with stage("domain", "cannot be plotted"):
            for draw in (plot.reconstructions, plot.marginals, plot.latent):
                draw(vae, data).encode()
        with stage("domain", "gives another model once that is saved and loaded"):
            modules = {
                kind: arguments[kind]
                for kind in (*KINDS, "net")
                if "given" in getattr(vae.config, kind) and kind in arguments
            }
            twin = VAE.load(vae.save(Path(folder, "saved.safetensors")), **modules)
            with seeded(0):
                ours = vae.schema.to_tensor(vae.reconstruct(data))
            with seeded(0):
                _require_same(twin.schema.to_tensor(twin.reconstruct(data)), ours, "in reconstruct")
        with stage("domain", "changes the data"):
            _require_same(_read(vae, data).x, whole.x, "after the verbs")


def _check_verbs(vae: VAE, some: Batch) -> None:
    def held(batch: Batch) -> Any:
        return (vae.schema.restore(batch.x), _as_given(vae, batch.y))

    data, count, y = held(some), len(some.x), _as_given(vae, some.y)
    with stage("domain", "cannot be scored"):
        scores = {"embed": vae.embed(data), "anomaly": vae.anomaly(data)}
        if vae.evaluate(data, 2).elbo is not None:
            scores["log_prob"] = vae.log_prob(data, 2)
        for name, found in scores.items():
            require(len(found) == count and found.isfinite().all(), f"{name} is not finite for each row")
    verbs = {
        "reconstruct": lambda: vae.reconstruct(data),
        "decode": lambda: vae.decode(scores["embed"], y),
        "generate": lambda: vae.generate(count, y),
        "sample": lambda: vae.sample(count, y),
        "interpolate": lambda: vae.interpolate(held(some.pick(slice(1))), held(some.pick(slice(-1, None))), count),
    }
    for name, verb in verbs.items():
        with stage("domain", f"cannot read what {name} gives"):
            rows = verb()
            require(len(vae.schema.to_tensor(rows)) == count, "it has another number of rows")
            if name == "sample":
                vae.evaluate((rows, y), 1)
    if vae.missing and structure_of(vae).has_density:
        with stage("domain", "does not keep what impute found"):
            known, fillable = ~some.x.isnan(), torch.ones(some.x[0].numel(), dtype=torch.bool)
            fillable[list(vae.schema.empty_cells)] = False
            for filled in (vae.impute(data, 2), *vae.impute(data, 2, draws=2)):
                x = vae.schema.to_tensor(filled)
                require(not x.flatten(1)[:, fillable].isnan().any(), "a hole is left")
                _require_same(x[known], some.x[known], "outside the holes")


def _read(vae: VAE, data: Any) -> Batch:
    rows = Tracer(vae).open(data).check()
    with seeded(0):
        return rows.head(len(rows)).to(torch.device("cpu"))


def _as_given(vae: VAE, y: Tensor | None) -> Any:
    return [vae.schema.label(int(label)) for label in y] if y is not None and vae.classes else y


def _require_same(found: Tensor, expected: Tensor, where: str) -> None:
    if found.ndim > 1 and found.shape[1] < expected.shape[1]:  # ragged rows may have had more padding
        found = resized(found, expected.shape[1])
    same = found.shape == expected.shape and torch.allclose(found.double(), expected.double(), 1e-5, 1e-6, True)
    require(same, f"the rows differ {where}")
