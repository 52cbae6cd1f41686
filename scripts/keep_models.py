"""Save a small model of each built-in part in the present format, with what it must give for good.

Run it from the repository's root after adding a part or a format. It never replaces a kept file.
"""

import json
import sys
from pathlib import Path

import torch

from pyro_vae import files

sys.path.insert(0, "tests")
from helpers import fit, rows, tiny
from test_saving import outputs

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
]

for *parts, settings in MODELS:
    path = Path(f"tests/saved/format-{files.FORMAT}/{'-'.join(parts)}.safetensors")
    if path.exists():
        continue
    torch.manual_seed(0)
    vae = tiny(*parts, **{"latent": 3, **settings})
    x, z = rows(64, vae.shape, parts[2]), torch.randn(2, vae.latent)
    y = torch.arange(64) % 3 if vae.classes else torch.randn(64, 2) if vae.context else None
    if vae.missing:
        x[::3, 1] = torch.nan
    fit(vae, (x, y), epochs=20, lr=0.01)
    given = {"x": x[:2], "y": None if y is None else y[:2], "z": z}
    kept = given | outputs(vae.eval(), **given)
    vae.save(path)
    path.with_suffix(".json").write_text(
        json.dumps({k: None if v is None else v.tolist() for k, v in kept.items()}) + "\n"
    )
