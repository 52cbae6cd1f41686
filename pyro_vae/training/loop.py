"""The epochs of a run, from the first step to the weights that are kept."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch

from ..data import Batch, Rows
from ..data.labels import UNKNOWN
from ..data.survey import seems_sorted
from ..inference import labels
from ..inference.estimates import active_units, check_supports
from ..inference.tracer import Tracer
from ..parts import initializing
from ..parts.past import past_of
from ..progress import Bar
from ..runtime import CPU, on_its_device, running, seeded, uninterrupted, warn
from . import learning
from .guesses import Guesses, labelled, shares_of
from .history import History
from .holdout import HeldOut, TrainingData
from .objectives import PriorObjective, posterior_draws
from .plan import make_plan
from .processes import Processes
from .request import Request
from .step import Trainer

Callback = Callable[[Any, History], Any]
DIVERGED = 20  #: this many skipped steps in a row end a run


class Loop:
    """Carries out one run. All of its randomness follows from `seed`. Making it leaves the weights as they are.

    Args:
        saved: What `get_state` gave for a run that is to go on.
    """

    def __init__(
        self,
        tracer: Tracer,
        data: TrainingData,
        request: Request,
        processes: Processes,
        seed: int,
        saved: dict[str, Any] | None = None,
    ):
        self.tracer, self.model, self.data, self.processes = tracer, tracer.model, data, processes
        self.seed, self.device = saved["seed"] if saved else seed, processes.device
        self.history = History(is_elbo=not tracer.structure.own_loss)
        self.best: dict[str, Any] | None = None  # the epoch, loss and weights that early stopping would keep
        self.held = HeldOut(*saved["held_out"]) if saved else data.hold_out(request, tracer)
        self.rows, val, stop = data.split(self.held)
        self.val = stop if val is None else val
        self.rows = self.model.schema.domain.for_training(self.rows)
        with seeded(self.seed, self.device):
            self.sample = learning.draw_sample(self.rows)
            if self.sample.y is not None:
                self.sample = Batch(self.sample.x, labels.drawn(self.model.schema, self.sample.y))
            self.plan = make_plan(request, tracer, self.rows, stop is not None, saved and saved["config"]["training"])
            # Real rows give each `pyro.param` its first value, and show a posterior outside the prior's support.
            with running(self.model):
                some = self.sample.pick(slice(min(tracer.capacity, self.plan.batch_size)))
                check_supports(tracer, tracer.run(some.to(self.device)))
        self.told = None if data.survey.labels is None else data.survey.labels[data.trained_on(self.held)]
        self.guesses = None
        if self.told is not None and (self.told == UNKNOWN).any():
            if request.own_loop:
                raise ValueError("y is missing for some rows, and a trainer needs every label: only fit infers them")
            self.guesses = Guesses(tracer, self.rows, self.told, self.plan.epochs, saved and saved["guesses"])
        self.settled = self.guesses.settled if self.guesses else 0  #: no epoch up to this one can be the best
        self.watched = stop if stop is not None else val if self.plan.patience else None
        self.trainer = Trainer(tracer, self.plan, request, processes)
        self.record: Callable[[], None] = lambda: None  #: keeps an epoch that has ended, and is not interrupted
        self.flush: Callable[[], object] = lambda: None  #: returns once all that was recorded can be read

    def start(self) -> Self:
        """Bring the model to where the first epoch begins."""
        model, identity = self.model, self.data.survey.identity()
        trained = {kind: part for kind, part in model.parts.items() if self.plan.only in (None, kind)}
        due = initializing.due(trained, len(self.rows), self.sample, self.rows.schema)
        for kind, part in model.parts.items():
            if kind not in due and past_of(part).rows:
                initializing.check_scales(part, self.sample, self.rows.schema, same_x=identity in model.untrained_rows)
        for kind in trained.keys() - due:
            initializing.widen(trained[kind], self.sample)
        with seeded(self.seed, self.device):
            if seems_sorted(self.rows, self.sample):
                warn(
                    "the stream seems sorted, and training can shuffle it only within blocks of four million cells, "
                    "so the model will be worse than it could be: shuffle the data at its source"
                )
            learning.initialize(model, self.rows, self.sample, due)
        if self.told is not None and not self.guesses:
            self._note_shares(self.told)
        held = len(self.held.val) + len(self.held.stop)
        model.untrained_rows[identity] = min(held, model.untrained_rows.get(identity, held))
        self.processes.follow(model.state_dict().values())
        return self

    def _note_shares(self, told: torch.Tensor) -> None:
        """A label that these rows lack keeps the share that it had."""
        schema, shares = self.model.schema, shares_of(told, self.model.classes)
        shares = torch.where(shares > 0, shares, schema.shares())
        self.model.schema = replace(schema, label_shares=tuple((shares / shares.sum()).tolist()))

    def get_state(self) -> dict[str, Any]:
        """All that the run needs to go on, apart from its plan."""
        return {
            "seed": self.seed,
            "held_out": tuple(self.held),
            "history": self.history.rows(),
            "named_losses": self.history.named_losses(),
            "weights": self.model.state_dict(),
            "learned": learning.get_record(self.model),
            "optimizer": self.trainer.optim.get_state(),
            "streak": float(self.trainer.streak),
            "best": self.best,
            "guesses": self.guesses and self.guesses.get_state(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Bring the model to where a saved run stopped."""
        self.model.load_state_dict(state["weights"])
        self.trainer = self.trainer.renewed()  # loading may have changed which weights there are
        learning.set_record(self.model, state["learned"])
        self.trainer.optim.set_state(state["optimizer"])
        self.trainer.streak.fill_(state["streak"])
        self.best = state["best"]
        for epoch, row in enumerate(state["history"]):
            self.history.append(*row)
            for name in self.trainer.losses:
                self.history.add_loss(name, state["named_losses"][name][epoch] if state["named_losses"] else math.nan)
        self.rows.skip(len(self.history))

    def is_over(self) -> bool:
        since = max(self.best["epoch"] if self.best else 0, math.ceil(self.plan.warmup), self.settled)
        out_of_patience = self.plan.patience is not None and len(self.history) - since >= self.plan.patience
        return len(self.history) >= self.plan.epochs or out_of_patience

    def run(self, began: float, callbacks: list[Callback], progress: bool) -> None:
        """Train to the end. `began` is the time of the call, by `time.perf_counter`."""
        history, plan, processes = self.history, self.plan, self.processes
        began -= history.seconds[-1] if history else 0
        sources = [self.rows]
        if isinstance(self.trainer.objective, PriorObjective):
            with seeded(self.seed, self.device):
                self._guess(self.settled)
                sources = posterior_draws(self.tracer, self.rows, plan.epochs)
        for rows in sources if self.val is None else [*sources, self.val]:
            rows.hold(self.device)
        total, done = plan.epochs * plan.steps, len(history) * plan.steps
        try:
            with Bar(total, self._status, initial=done, unit="step", disable=not (progress and processes.leads)) as bar:
                if plan.compiled and not self.is_over():
                    bar.announce("compiling the step, which may take a minute the first time")
                while not self.is_over():
                    if sources[0] is self.rows:
                        self._guess(len(history))
                    self._train(sources[len(history) % len(sources)], bar)
                    self._close_epoch(began)
                    if callbacks:  # they may read the files
                        self.flush()
                    for callback in callbacks if processes.leads else ():
                        with on_its_device(self.model):
                            callback(self.model, history)
                    processes.wait_for_leader()
                    processes.follow(self.model.state_dict().values())
        finally:
            self.trainer.backend.forget()
            self.model.zero_grad()
            if self.best is not None:
                self.model.load_state_dict(self.best["weights"])
                history.best_epoch = self.best["epoch"]

    def _guess(self, epoch: int) -> None:
        if self.guesses:
            with seeded(self.seed + epoch, self.device):
                self.guesses.draw(epoch)

    def _train(self, rows: Rows, bar: Bar) -> None:
        """Take the steps of one epoch."""
        plan, trainer, epoch = self.plan, self.trainer, len(self.history)
        order = self.seed + (epoch + 1) * 1_000_003  # shared; each process then draws its own noise
        trainer.reset_totals()
        taken, trainer.number = 0, epoch * plan.steps
        with seeded(order + 1 + self.processes.rank, self.device), trainer.stepping():
            for batch in rows.epoch(plan.batch_size, order, self.processes.share):
                # A sampler's epochs may vary in length.
                trainer.number = epoch * plan.steps + min(taken, plan.steps - 1)
                with uninterrupted():
                    trainer.step(*(batch if isinstance(batch, Batch) else [batch]), wait=False)
                if not taken:
                    bar.set_description(f"epoch {epoch + 1}/{plan.epochs}", refresh=False)
                taken += 1
                bar.update()
                if taken % 256 == 0 and trainer.streak >= DIVERGED:
                    break
        totals, streak = trainer.read_totals(), int(trainer.streak)
        never = not totals["rows"] and epoch + 1 == plan.epochs
        if streak >= DIVERGED or totals["skipped"] >= max(DIVERGED, taken / 2) or never:
            first = epoch * plan.steps + 1 + (taken - streak if streak > taken else int(trainer.before_skip))
            raise FloatingPointError(
                f"training diverged in epoch {epoch + 1}. The first bad step was number {first:,} of the run, and the "
                f"loss or its gradient was not finite in {totals['skipped']:.0f} of this epoch's {taken} steps. They "
                "were skipped, so the weights are finite. Try a new model with a lower lr or precision='float32', and "
                "check your own parts for logs, roots and scales that can reach zero"
            )

    def _close_epoch(self, began: float) -> None:
        totals = self.trainer.read_totals()
        loss, kl = (_mean(totals[name], totals["measured"]) for name in ("negative_elbo", "kl"))
        if totals["rows"] and not totals["measured"]:  # each of a few rows happened to get another task
            loss = self._held_out_loss(self.rows)
        val_loss = self._held_out_loss(self.val)
        watched = val_loss if self.watched is self.val else self._held_out_loss(self.watched)
        with uninterrupted():
            reported = math.nan if self.held.trained else val_loss
            self.history.append(loss, reported, kl, time.perf_counter() - began, int(totals["skipped"]))
            for name in self.trainer.losses:
                self.history.add_loss(name, _mean(totals[name], totals["rows"]))
            if len(self.history) > self.settled and watched < (self.best["loss"] if self.best else math.inf):
                self.best = {
                    "epoch": len(self.history),
                    "loss": watched,
                    "weights": copy.deepcopy(self.model.state_dict()),
                }
            self.record()

    def _held_out_loss(self, rows: Rows | None) -> float:
        """The −ELBO of held-out rows, under the same noise at every epoch. Few rows get more draws."""
        if rows is None:
            return math.nan
        draws = max(1, min(16, 512 // len(rows)))
        total = self.trainer.totals.new_zeros(1)
        mine = torch.arange(len(rows))[self.processes.share]

        def loss_of(batch: Batch) -> torch.Tensor:
            with running(self.model):
                batch = labelled(self.tracer, batch)
            return torch.tensor(self.trainer.evaluate_loss(batch, elbo_draws=draws), dtype=torch.float64, device=CPU)

        with seeded(self.seed + self.processes.rank, self.device):
            for batch in rows.subset(mine).read(max(1, self.tracer.capacity // draws)) if len(mine) else ():
                total += float(sum(self.tracer.on_device(batch, loss_of, draws)))
        self.processes.add(total)
        return float(total) / len(rows)

    def _status(self) -> str:
        totals = self.trainer.read_totals()
        val = self.history.val_loss[-1] if self.history else math.nan
        loss = f"loss {totals['negative_elbo'] / totals['measured']:.2f}" if totals["measured"] else ""
        return loss + ("" if math.isnan(val) else f", val {val:.2f}")

    def review(self) -> None:
        """Warn of what went wrong in a run that has ended."""
        if skipped := sum(self.history.skipped):
            warn(f"{skipped} steps were skipped: their loss or gradient was not finite")
        if len(self.sample.x) < 20 or len(self.history) * self.plan.steps < 200:
            return
        with seeded(self.seed, self.device), running(self.model):
            some = self.sample.pick(torch.randperm(len(self.sample.x))[:256])
            active = active_units(self.tracer, some)
        if not active:
            warn(
                "the posterior has collapsed: no latent is active, so the model ignores z. Try a longer warmup "
                "or a lower beta; or the columns may be independent"
            )


def _mean(total: float, count: float) -> float:
    return total / count if count else math.nan
