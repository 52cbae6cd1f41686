"""The choices that fill in what the caller of `fit` left open."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from pyro.infer import ELBO, TraceEnum_ELBO

from ..backends.compiled import has_compiler
from ..backends.kernels import has_bf16
from ..data import Rows
from ..inference.tracer import Tracer
from ..model import Model
from ..nets import Net
from ..parts.contract import Borrowed
from ..parts.python_state import has_hooks, is_capturable
from ..runtime import first_tensor
from .losses import parts_with_losses
from .request import SMALL, Curve, Request, draws_of, value_at

HIDING = 0.125  #: with `missing=True`, this share of the rows lose random cells
DECAYING = "linear rise over 100 steps or a twentieth of the run, then linear decay to zero"
CONSTANT = "linear rise over 100 steps or fewer, then constant"
BRIEF = 250_000  #: a run that sees fewer rows in all is brief
CAPTURE_STEPS = 200  #: a shorter run does not repay the capture of its step
COMPILE_STEPS = 30_000  #: compiling takes as long as it saves over 10,000 to 35,000 steps, whatever the model
CAPTURE_WIDTH = 2**14  #: with this many numbers for a row, Python's share of a step is slight and recording is costly
CAPTURE_CELLS = 2**25  #: skip GPU capture above this many activations in a batch


@dataclass(frozen=True)
class Plan:
    """Every choice of a run, as `config.json` records it.

    A resumed run is given the saved fields, so a new field needs a default that means what runs did without it.
    """

    rows: int
    epochs: int
    batch_size: int
    steps: int  #: in an epoch
    objective: str
    draws: int
    beta: float | tuple[float, ...]  #: a function is recorded by its values at each tenth of the run
    warmup: float  #: in epochs
    patience: int | None
    only: str | None
    precision: str
    bf16: bool = False
    captured: bool = False
    optimizer: str = "given"
    schedule: str | None = None
    lr: float | tuple[float, ...] | None = None
    betas: tuple[float, float] | None = None
    weight_decay: float | None = None
    clip: float | None = None
    free_bits: float = 0.0
    compiled: bool = False
    hiding: float = 0.0  #: the share of each batch's rows that lose random cells
    penalty: str | None = None  #: its name

    def captured_sizes(self) -> list[int]:
        """The sizes of the batches whose step is captured. An epoch's short last batch comes only once in each."""
        last = [self.rows % self.batch_size] if self.epochs >= CAPTURE_STEPS else []
        return [self.batch_size, *last] if self.captured else []


def make_plan(request: Request, tracer: Tracer, rows: Rows, stops: bool, saved: dict[str, Any] | None = None) -> Plan:
    """Choose what the request leaves open, or take a `saved` run's choices. Nothing here depends on a timing."""
    model, width, anchor = tracer.model, tracer.structure.width, first_tensor(tracer.model)
    plan = _choose(request, tracer, rows, stops) if saved is None else Plan(**saved)
    # The rest follows from the machine, which may change between the sittings of a run.
    trained = model.prior if plan.only else model
    largest = max((p.numel() for net in trained.modules() if isinstance(net, Net) for p in net.parameters()), default=0)
    places = model.shape[0] if model.schema.ragged else math.prod(model.config.grid[1:])  # weights are used at each
    repays_bf16 = largest * places * plan.batch_size * plan.draws >= 2**23
    cells = width * plan.batch_size * plan.draws
    light = cells <= CAPTURE_CELLS if anchor.is_cuda else anchor.is_cpu and width < CAPTURE_WIDTH
    repays_capture = light and plan.epochs * plan.steps >= CAPTURE_STEPS and not isinstance(request.objective, ELBO)
    captured = repays_capture and may_record(model, request)
    if request.compile:
        _require_compilable(model, request)
    # Compiled code rounds otherwise, so a resumed run does as it did. One that may stop early has no known length.
    repays_compile = plan.compiled if saved else plan.epochs * plan.steps >= COMPILE_STEPS and not plan.patience
    unasked = request.compile is None and repays_compile and captured and anchor.is_cpu and has_compiler()
    return replace(
        plan,
        bf16=plan.precision == "auto" and anchor.dtype == torch.float32 and repays_bf16 and has_bf16(anchor.device),
        captured=captured or bool(request.compile),
        compiled=unasked or bool(request.compile),
    )


def _require_compilable(model: Model, request: Request) -> None:
    device = first_tensor(model).device.type
    if isinstance(request.objective, ELBO):
        raise ValueError("compile=True cannot record a Pyro ELBO, which reads its loss in Python: use objective='elbo'")
    if not may_record(model, request):
        raise ValueError(
            "compile=True needs a step that can be recorded: the model, each of its parts and any penalty must be "
            "capturable and have no hooks, and the rows must have one shape"
        )
    if device not in ("cpu", "cuda"):
        raise ValueError(f"compile=True works on a CPU or with CUDA, not on {device!r}")
    if device == "cpu" and not has_compiler():
        raise ValueError("compile=True needs a C++ compiler: install g++, clang++ or Visual Studio's cl, or set CXX")


def _choose(request: Request, tracer: Tracer, rows: Rows, stops: bool) -> Plan:
    count, draws = len(rows), draws_of(request.objective)
    objective = "elbo" if draws == 1 else "iwae"
    if isinstance(request.objective, ELBO):
        if kinds := [kind for kind in parts_with_losses(tracer) if kind != "decoder"]:
            raise ValueError(
                f"the {kinds[0]} has a loss of its own, which a Pyro ELBO cannot follow: use objective='elbo'"
            )
        objective, draws = type(request.objective).__name__, request.objective.num_particles
    elif tracer.structure.discrete:
        draws = max(draws, 2)  # each is the baseline of the other's gradient
    if not isinstance(request.objective, TraceEnum_ELBO):
        tracer.refuse_enumeration()
    if request.only and "prior" not in tracer.structure.used:
        raise ValueError("only='prior' has nothing to train: this model does not call self.prior")
    if request.batch_size and rows.batch_size and request.batch_size != rows.batch_size:
        raise ValueError(f"batch_size is {request.batch_size}, but the loader's is {rows.batch_size}: give one")
    advice = advice_for(tracer, count, request.only, request.epochs)
    suited = min(advice["batch_size"], max(8, 2**24 // (tracer.structure.width * draws)))
    batch_size = min(count, int(request.batch_size or rows.batch_size or suited))
    steps = rows.steps(batch_size)
    budget = advice["steps"] if count > 1 else 20  # one row has none to spare for early stopping
    epochs = int(request.epochs or min(1000, max(3, round(budget / steps))))

    ours = request.optimizer is None
    warmup = request.warmup
    if warmup is None:  # a long one would let small data be memorised before early stopping may act
        warms = ours and not (request.only or callable(request.beta))
        warmup = min(epochs / advice["run_over_warmup"], advice["warmup"]) if warms else 0
    schedule = CONSTANT if request.own_loop and not request.epochs else DECAYING
    default_optimizer: dict[str, Any] = {
        "optimizer": "AdamW",
        "schedule": "given" if callable(request.lr) else schedule,
        "lr": _recorded("lr", request.lr or advice["lr"] or round(min(5e-3, 0.026 / (epochs * steps) ** 0.25), 5)),
        "betas": advice["betas"],
        "weight_decay": advice["weight_decay"],
        "clip": 100.0,
    }
    return Plan(
        rows=count,
        epochs=epochs,
        batch_size=batch_size,
        steps=steps,
        objective=objective,
        draws=draws,
        beta=_recorded("beta", request.beta),
        warmup=float(warmup),
        patience=int(request.patience)
        if request.patience
        else max(advice["patience"] or 0, epochs // 5)
        if stops
        else None,
        only=request.only,
        precision=request.precision,
        free_bits=float(request.free_bits),
        penalty=None
        if request.penalty is None
        else getattr(request.penalty, "__name__", type(request.penalty).__name__),
        hiding=0.0 if request.only else hiding_for(tracer),
        **(default_optimizer if ours else {}),
    )


def hiding_for(tracer: Tracer) -> float:
    return HIDING if tracer.model.missing and tracer.structure.data_site == "x" else 0.0


def advice_for(tracer: Tracer, rows: int, only: str | None, epochs: int | None = None) -> dict[str, Any]:
    """The defaults for this many rows. The decoder may know better or, if it is trained alone, the prior."""
    steps, batch_size = (3000, 64) if rows < SMALL else (9400, 256)
    if only and tracer.model.config.stepwise:  # a batch has latents for many steps, and they are encoded anew
        steps, batch_size = 1000, 16
    elif only:  # a loss of the prior's own is noisier than a density, and its steps are cheap
        steps = 4 * steps if tracer.structure.own_loss else 1500
    usual = {"steps": steps, "batch_size": batch_size, "lr": None, "weight_decay": 0.1, "patience": 10, "warmup": 10}
    own: dict[str, Any] = getattr(tracer.model.parts[only or "decoder"], "training_defaults", lambda _: {})(rows)
    if not (own or only) and epochs and SMALL <= rows < BRIEF / epochs:
        # A few passes over many rows go further with more steps, and with less momentum.
        return usual | {"batch_size": 128, "betas": (0.8, 0.98), "run_over_warmup": 2}
    return usual | own | {"betas": (0.9, 0.99), "run_over_warmup": 3}


def _recorded(name: str, value: float | Curve) -> float | tuple[float, ...]:
    return tuple(value_at(name, value, tenth / 10) for tenth in range(11)) if callable(value) else float(value)


def may_record(model: Model, request: Request) -> bool:
    """Whether all that a step runs, as it is now, is free of Python that a replay would skip."""
    parts = list(model.parts.values())
    modules = list(model.children())
    if request.only and not model.overrides_statement():
        modules = [model.prior, *(v.encoder for v in vars(model.prior).values() if isinstance(v, Borrowed))]
    # A subclass's `capturable = True` vouches for the modules that it adds, but each part speaks for itself.
    capturable = all(is_capturable(module, vouched=module not in parts) for module in modules)
    capturable &= getattr(request.penalty, "capturable", request.penalty is None)
    return model.capturable and capturable and not has_hooks(model) and not model.schema.ragged
