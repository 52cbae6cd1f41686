"""Each kind of data, and a tour of all that can be asked of its model."""

import math

import numpy as np
import torch
from helpers import SMALL, fit, repeatably, rows
from sample_data import BATCHES, LIGHT, cells, people, photos

from pyro_vae import VAE, export, plot

NET = {"net": ("resmlp", SMALL["resmlp"])}


def holed(x):
    x = x.clone()
    x.view(len(x), -1)[::3, 0] = math.nan
    return x


#: For each: the rows, their y, and the arguments of `from_data`.
KINDS = {
    "bits": lambda: (
        holed(rows(60, (1, 6, 6))),
        np.arange(60) % 3,
        {"prior": ("maf", SMALL["maf"]), "classes": 3, **NET},
    ),
    "real": lambda: (
        holed(rows(60, (5,), "gaussian")),
        torch.randn(60, 2),
        {"decoder": "gaussian", "prior": ("vamp", SMALL["vamp"]), "context": 2, "latent": 2},
    ),
    "codes": lambda: (
        holed(rows(60, (5,), "categorical")),
        None,
        {"decoder": ("categorical", SMALL["categorical"]), **NET},
    ),
    "table": lambda: (people(120), np.arange(120) % 2, {"decoder": ("table", SMALL["table"]), "classes": 2}),
    "photographs": lambda: (photos(), None, LIGHT),
    "cells": lambda: (cells(60, 12), BATCHES * 30, {"classes": BATCHES, **NET}),
}


def trained(kind):
    x, y, arguments = KINDS[kind]()
    vae = VAE.from_data(x, **arguments)
    fit(vae, (x, y), val=0.2)
    return vae, x, y


def fixed_answers(vae, x, y):
    """What the verbs give that draw nothing, as tensors."""
    data, one = (x, y), None if y is None else y[1]
    z = vae.embed(data)
    given = [vae.reconstruct(data), vae.decode(z, y), vae.interpolate(*((x[k : k + 1], one) for k in (0, 1)), 3)]
    answers = [z, vae.anomaly(data), vae.anomaly(data, cells=True)]
    if vae.config.prior["name"] in ("mixture", "vamp"):
        answers.append(vae.clusters(data))
    return answers + [found if isinstance(found, torch.Tensor) else vae.schema.to_tensor(found) for found in given]


def ask_everything_else(vae, x, y, folder):
    """Call the verbs that draw, the plots and the exports, and check what little is sure."""
    data, one = (x, y), None if y is None else y[1]
    assert math.isfinite(vae.evaluate(data, 3).elbo) and vae.log_prob(data, 2).isfinite().all()
    assert len(vae.generate(3, one)) == len(vae.sample(3, one)) == 3 and len(vae.reconstruct(data, True, y=one)) == len(
        x
    )
    if vae.missing:
        for filled in (vae.impute(data, 4), *vae.impute(data, 4, draws=2)):
            assert not vae.schema.to_tensor(filled).isnan().any()
        column, value = ("hours", 40) if vae.columns else (1, 1)
        drawn = vae.sample(3, one, given={column: torch.full((3,), value, device=next(vae.parameters()).device)})
        assert (np.array(drawn[column] if vae.columns else drawn.flatten(1)[:, column].numpy()) == value).all()
    other = vae.with_prior(("flow_matching", SMALL["flow_matching"]))
    assert math.isfinite(fit(other, data, only="prior").train_loss[-1]) and len(other.generate(2, one)) == 2
    assert vae.loss(vae.schema.to_tensor(x), y).isfinite()
    assert math.isfinite(fit(vae, data, penalty=lambda vae, x, z: z.var()).penalty[-1])
    assert math.isfinite(repeatably(vae.trainer, data).step(x, y))
    for draw in (plot.reconstructions, plot.latent, plot.marginals):
        assert draw(vae, data).encode()
    assert export.onnx(vae, folder / "encoder.onnx", "encoder").exists()
    assert export.explorer(vae, folder / "page.html", data).exists()
