"""What comes before the first step: the checks of a call."""

import time
from typing import Any

import torch

from ..data.labels import UNKNOWN
from ..inference.tracer import Tracer
from ..model import Model
from ..runtime import seeded, turn
from .guesses import leave_labels_to_the_prior
from .holdout import TrainingData
from .loop import Callback, Loop
from .processes import Processes, choose_device
from .request import Request


class Launch:
    """A call of `fit` or `trainer`, with its arguments and every row checked. Making it changes no trained weight."""

    def __init__(
        self,
        model: Model,
        data: Any,
        val: Any,
        request: Request,
        device: str | torch.device | None,
        callbacks: Any = (),
    ):
        self.model, self.request, self.began = model, request, time.perf_counter()
        self.callbacks: list[Callback] = [callbacks] if callable(callbacks) else list(callbacks)
        if not all(map(callable, self.callbacks)):
            raise TypeError("each of callbacks must be a function of (vae, history)")
        if request.patience and val is None:
            raise ValueError("patience needs val: the data, or the fraction of it, on which to watch the loss")
        if torch.is_inference_mode_enabled():
            raise ValueError(
                "training needs gradients, which torch.inference_mode() forbids: call this outside that block"
            )
        if any(weight.is_inference() for weight in model.parameters()):
            raise ValueError("this model was made under torch.inference_mode(), so it cannot learn: make it outside")
        self.processes = Processes(choose_device(device, model))
        self.processes.wait_for_leader()
        with turn:  # the one draw from the caller's generator. Each epoch is seeded from it, so none needs saving
            self.seed = self.processes.number(int(torch.randint(2**62, ())))
        tracer = Tracer(model)
        tracer.require_elbo()
        with seeded(self.seed):
            self.data = TrainingData(tracer, data, val)
            if (told := self.data.survey.labels) is not None and (told == UNKNOWN).any() and not request.own_loop:
                leave_labels_to_the_prior(tracer)

    def tracer(self) -> Tracer:
        """That of the model on the device of the run."""
        return Tracer(self.model.to(self.processes.device))

    def loop(self, saved: dict[str, Any] | None = None) -> Loop:
        """The loop of a new run, which must then be started, or of a `saved` one, which must be given its state."""
        return Loop(self.tracer(), self.data, self.request, self.processes, self.seed, saved)
