"""What comes before the first step: the checks of a call, and the run to resume."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch

from ..inference.tracer import Tracer
from ..model import Model
from ..runtime import seeded, turn
from .history import History
from .holdout import TrainingData
from .loop import Loop, Recorder
from .processes import Processes, choose_device
from .request import Request
from .step import Trainer


class Storage(Recorder, Protocol):
    """A place that keeps a run, and may hold one to resume."""

    def claim(self, processes: Processes) -> AbstractContextManager[None]:
        """Keep other runs out."""

    def saved_state(self, tracer: Tracer, data: TrainingData, request: Request) -> dict[str, Any] | None:
        """The run that is to go on, if there is one. Raises an error if this call is not that run's."""

    def check(self, loop: Loop) -> None:
        """The last chance to refuse before the model changes."""

    def before_run(self, loop: Loop) -> None: ...


@contextmanager
def launch(
    model: Model,
    data: Any,
    val: Any,
    request: Request,
    device: str | torch.device | None,
    callbacks: Any,
    progress: bool,
    storage: Storage | None,
) -> Iterator[tuple[History, Callable[[], None]]]:
    """A run's history, and the function that carries it out. No weight changes until every check has passed."""
    began = time.perf_counter()
    callbacks = [callbacks] if callable(callbacks) else list(callbacks)
    if not all(map(callable, callbacks)):
        raise TypeError("each of callbacks must be a function of (vae, history)")
    if request.patience and val is None:
        raise ValueError("patience needs val: the data, or the fraction of it, on which to watch the loss")
    processes, seed, checked = _open(model, data, val, device)
    with storage.claim(processes) if storage else nullcontext():
        tracer = Tracer(model.to(processes.device))
        saved = storage.saved_state(tracer, checked, request) if storage else None
        loop = Loop(Tracer(model), checked, request, processes, seed, saved)
        if storage:
            storage.check(loop)
        if saved:
            loop.set_state(saved)
        else:
            loop.start()
        if storage:
            storage.before_run(loop)
        yield loop.history, lambda: loop.run(began, callbacks, progress, storage)


def make_trainer(model: Model, data: Any, request: Request, device: str | torch.device | None) -> Trainer:
    """`VAE.trainer`: the model prepared as for `fit` on all of the data, and the trainer that `fit` would drive."""
    processes, seed, checked = _open(model, data, None, device)
    loop = Loop(Tracer(model.to(processes.device)), checked, request, processes, seed)
    loop.start()
    return loop.trainer


def _open(model: Model, data: Any, val: Any, device: str | torch.device | None) -> tuple[Processes, int, TrainingData]:
    if torch.is_inference_mode_enabled():
        raise ValueError("training needs gradients, which torch.inference_mode() forbids: call this outside that block")
    if any(weight.is_inference() for weight in model.parameters()):
        raise ValueError(
            "this model was made under torch.inference_mode(), so it cannot learn: build or load it outside"
        )
    processes = Processes(choose_device(device, model))
    processes.wait_for_leader()
    with turn:  # the one draw from the caller's generator. Each epoch is seeded from it, so none needs saving
        seed = processes.number(int(torch.randint(2**62, ())))
    tracer = Tracer(model)
    tracer.require_elbo()
    with seeded(seed):
        return processes, seed, TrainingData(tracer, data, val)
