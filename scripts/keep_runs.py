"""Save each run of `tests/kept_runs.py` in the present format, stopped halfway, with how it would have ended.

Run it from the repository's root after adding a format. It never replaces a kept run.
"""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from pyro_vae import VAE
from pyro_vae.files import FORMAT

sys.path.insert(0, "tests")
from helpers import stop_at
from kept_outputs import run_outputs
from kept_runs import RUNS

for name, call in RUNS.items():
    kept = Path(f"tests/saved/format-{FORMAT}/runs/{name}")
    if kept.exists():
        continue
    torch.manual_seed(0)
    vae, data, options = call()
    history = vae.fit(data, progress=False, **options)
    ending = {"train_loss": history.train_loss, "val_loss": history.val_loss}
    if not isinstance(data, torch.utils.data.DataLoader) and "epochs" in options:  # a long run drifts
        ending["embedding"] = vae.embed(data)[:3].tolist()
    torch.manual_seed(0)
    vae, data, options = call()
    with tempfile.TemporaryDirectory() as folder:
        with suppress(KeyboardInterrupt):
            vae.fit(data, run_dir=Path(folder, name), callbacks=stop_at(len(history) // 2), progress=False, **options)
        shutil.copytree(Path(folder, name), kept, ignore=shutil.ignore_patterns("*.png", ".lock"))
    kept.with_suffix(".json").write_text(json.dumps(ending) + "\n")
    if not isinstance(data, torch.utils.data.DataLoader):
        outputs = run_outputs(VAE.load(kept / "model.safetensors"), data)
        (kept / "outputs.json").write_text(json.dumps({key: value.tolist() for key, value in outputs.items()}) + "\n")
