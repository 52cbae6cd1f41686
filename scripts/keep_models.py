"""Save a small model of each built-in part in the present format, with what it must give for good.

Run it from the repository's root after adding a part or a format. It never replaces a kept file.
"""

import json
import sys
from pathlib import Path

import torch

from pyro_vae import VAE, files

sys.path.insert(0, "tests")
from helpers import SMALL, fit, rows, tiny
from kept_outputs import kept_frame, layout_outputs, outputs, steps_outputs, subclass_outputs
from sample_data import LABELLED, LIGHT, STEPS, TwoLevelVAE, cells, photos

MODELS = [
    ("normal", "diagonal", "bernoulli", "mlp", {"shape": (1, 3, 3)}),
    ("maf", "full", "gaussian", "resmlp", {"shape": (20,), "missing": True, "context": 2}),
    ("nsf", "iaf", "continuous_bernoulli", "conv", {"shape": (2, 5, 4), "classes": 3}),
    ("mixture", "diagonal", "categorical", "resmlp", {}),
    ("vamp", "diagonal", "poisson", "mlp", {"classes": 3}),
    ("maf", "iaf", "negative_binomial", "mlp", {"latent": 1}),
    ("mixture", "diagonal", "bernoulli", "mlp", {}),
    ("flow_matching", "diagonal", "gaussian", "mlp", {}),
    ("flow_matching", "full", "bernoulli", "mlp", {"classes": ["a", "b", "c"], "conditioned": ("prior", "encoder")}),
    ("normal", "iaf", "bernoulli", "mlp", {"context": 2, "conditioned": ("prior", "encoder", "decoder")}),
    ("mixture", "full", "poisson", "mlp", {"classes": 3, "conditioned": ("prior",)}),
    ("maf", "diagonal", "bernoulli", "mlp", {"classes": 3, "conditioned": ("prior", "decoder")}),
    ("mixture", "diagonal", "table", "resmlp", {"missing": True}),
    ("mixture", "diagonal", "counts", "resmlp", {"classes": 3}),
    ("pyramid", "diagonal", "pixels", "conv", {"shape": (3, 8, 7), "latent": (2, 4, 4)}),
    ("pyramid", "outlined", "pixels", "conv", {"shape": (1, 8, 7), "latent": (2, (2, 4, 4))}),
    ("flow_matching", "outlined", "gaussian", "conv", {"shape": (1, 8, 7), "latent": (2, (2, 4, 4))}),
]


def keep(name, train, *arguments):
    """`train` gives a model and its outputs."""
    path = Path(f"tests/saved/format-{files.FORMAT}/{name}.safetensors")
    if not path.exists():
        torch.manual_seed(0)
        vae, kept = train(*arguments)
        vae.save(path)
        path.with_suffix(".json").write_text(json.dumps(kept, default=torch.Tensor.tolist) + "\n")


def from_parts(parts, settings):
    vae = tiny(*parts, **{"latent": 3, **settings})
    x, z = rows(64, vae.shape, parts[2]), torch.randn(2, vae.latent)
    y = torch.arange(64) % 3 if vae.classes else torch.randn(64, 2) if vae.context else None
    if vae.missing:
        x[::3, 1] = torch.nan
    fit(vae, (x, y), epochs=20, lr=0.01)
    given = {"x": x[:2], "y": None if y is None else y[:2], "z": z}
    return vae, given | outputs(vae.eval(), **given)


def from_data(data, arguments, outputs_of):
    vae = VAE.from_data(data, **arguments)
    fit(vae, data, epochs=20)
    return vae, outputs_of(vae, data)


def from_a_subclass():
    """It has a constructor of its own, and another prior than that was given."""
    vae = TwoLevelVAE(8, shape=6, latent=2, net=("mlp", SMALL["mlp"]), classes=3).with_prior(("maf", SMALL["maf"]))
    fit(vae, LABELLED, epochs=20, lr=0.01)
    return vae, subclass_outputs(vae)


# Models that `from_data` built, which have a layout.
FROM_DATA = {
    "every-kind": (
        kept_frame(),
        {"decoder": ("table", SMALL["table"]), "net": ("resmlp", SMALL["resmlp"]), "latent": 2},
    ),
    "flow-on-a-grid": (
        photos() / 255,
        {"prior": ("flow_matching", {"width": 4, "steps": 2}), "net": LIGHT["net"], "latent": (4, 8, 5)},
    ),
    "named-genes": (cells(30, 12), {"prior": "normal", "net": ("resmlp", SMALL["resmlp"]), "latent": 2}),
}

for *parts, settings in MODELS:
    keep("-".join(parts), from_parts, parts, settings)
for name, case in FROM_DATA.items():
    keep(f"layouts/{name}", from_data, *case, layout_outputs)
for name, case in STEPS.items():
    keep(f"steps/{name}", from_data, *case, steps_outputs)
keep("subclasses/two-levels", from_a_subclass)
