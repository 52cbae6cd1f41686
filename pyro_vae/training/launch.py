"""What comes before the first epoch: checks, the run's folder, and the checkpoint to resume."""

import sys
import time
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..files.storage import PathLike
from ..inference import evaluation
from ..runs import checkpoint, folder
from ..runtime import seeded
from .history import History
from .loop import Trainer
from .plan import Request
from .processes import Processes, choose_device

if TYPE_CHECKING:
    from ..vae import VAE


def fit(
    vae: "VAE",
    data: Any,
    val: Any,
    request: Request,
    device: str | torch.device | None,
    run_dir: PathLike | None,
    resume: bool,
    callbacks: Any,
    progress: bool,
) -> History:
    """`VAE.fit`. Nothing in the model changes until the arguments and the data have passed their checks."""
    began = time.perf_counter()
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, callbacks)):
        raise TypeError("each of callbacks must be a function of (vae, history)")
    if isinstance(val, Real) and not 0 < float(val) < 1:
        raise ValueError(f"val must be data, or a fraction between 0 and 1, not {val!r}")
    if request.patience and val is None:
        raise ValueError("patience needs val: the data, or the fraction of it, on which to watch the loss")
    if resume and run_dir is None:
        raise ValueError("resume=True needs the run_dir to resume")
    processes = Processes(choose_device(device, vae))

    with ExitStack() as stack:
        # The one draw from the caller's generator. Each epoch is seeded from it, so none needs saving.
        seed = processes.number(int(torch.randint(2**62, ())))
        with seeded(seed):
            rows = evaluation.rows_of(vae, data).check()
            if val is not None and not isinstance(val, Real):
                val = evaluation.rows_of(vae, val, columns=rows.schema.columns).check()
        place = stack.enter_context(folder.claim(run_dir, resume)) if run_dir is not None and processes.leads else None
        saved = checkpoint.load(place, processes) if resume else None
        trainer = Trainer(vae.to(processes.device), rows, val, request, processes, saved["seed"] if saved else seed)
        stack.callback(vae.zero_grad)
        if saved:
            checkpoint.compare(saved["config"], trainer.config)
        if place is not None and run_dir is not None:
            folder.write_config(place, run_dir, trainer.config)
            if place != Path(run_dir).expanduser():
                print(f"{run_dir} holds an earlier run: this one is in {place}", file=sys.stderr)
        trainer.start(place, saved)
        trainer.run(began, callbacks, progress)
    return vae.history
