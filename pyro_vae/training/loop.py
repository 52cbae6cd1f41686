"""The epochs of a run, from the first step to the weights that are kept."""

import math
import time
import warnings
import zlib
from collections.abc import Callable
from dataclasses import asdict
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..data import Rows
from ..inference import evaluation
from ..parts import contract as parts
from ..progress import Bar
from ..runs import checkpoint, folder, saving
from ..runs.recorder import Recorder
from ..runtime import first_tensor, mode, running, seeded, uninterrupted
from .history import History
from .objectives import posterior_draws
from .plan import Request, make_plan
from .processes import Processes
from .step import Step

if TYPE_CHECKING:
    from ..vae import VAE

Callback = Callable[["VAE", History], Any]
DIVERGED = 20  #: this many skipped steps in a row end a run


class Trainer:
    """Carries out one run. All of its randomness follows from `seed`."""

    def __init__(
        self, vae: "VAE", rows: Rows, val: Rows | Real | None, request: Request, processes: Processes, seed: int
    ):
        self.vae, self.processes, self.seed, self.device = vae, processes, seed, processes.device
        self.history = History()
        self.recorder: Recorder | None = None
        self.best: dict[str, Any] | None = None  # the epoch, loss and weights that early stopping would keep
        with seeded(seed):
            if isinstance(val, Real):
                if len(rows) < 2:
                    raise ValueError("val cannot be a fraction of a single row")
                rows, val = rows.split(min(len(rows) - 1, max(1, round(float(val) * len(rows)))))
            self.watched = val if request.patience else None
            stops = request.stops_by_itself(len(rows))
            if stops:
                rows, self.watched = rows.split(min(500, max(4, round(0.12 * len(rows)))))
            self.rows, self.val = rows, self.watched if val is None else val
            self.sample = rows.sample(max(256, rows.block))
            self.plan = make_plan(request, vae, rows, stops)
        self.step = Step(vae, self.plan, request, processes)
        self.config = {
            "model": {**vae._arguments, "dtype": str(first_tensor(vae).dtype), "columns": rows.schema.columns},
            "data": {
                "rows": len(rows),
                "val_rows": 0 if self.val is None else len(self.val),
                "checksum": zlib.crc32(self.sample.x[:256].cpu().double().nan_to_num().numpy().tobytes())
                if rows.steady
                else None,
            },
            "training": {**asdict(self.plan), "precision": request.precision},
            "optimizer": self.step.optim.describe(),
            "device": str(self.device),
            "processes": processes.size,
            "torch": str(torch.__version__),
        }

    def start(self, place: Path | None, saved: dict[str, Any] | None) -> None:
        """Bring the model to where the first epoch to run begins."""
        vae, history = self.vae, self.history
        if saved:
            vae.load_state_dict(saved["weights"])
            self.step.optim.set_state(saved["optimizer"])
            self.step.streak.fill_(saved["streak"])
            self.best = saved["best"]
            for row in saved["history"]:
                history.append(*row)
            self.rows.skip(len(history))
        trained = ["prior"] if self.plan.only else parts.KINDS
        with seeded(self.seed, self.device):
            if not saved:
                vae._initialize(self.sample, [kind for kind in trained if parts.is_new(vae.get_submodule(kind))])
                self.processes.follow(vae.state_dict().values())
            for kind in trained:
                parts.mark(vae.get_submodule(kind), new=False)
            vae._remember(self.rows.schema.columns)
            vae.history, history.run_dir = history, place
        with seeded(self.seed, self.device):
            self.sources = posterior_draws(vae, self.rows, self.plan.epochs) if self.plan.only else [self.rows]
            if place is not None:
                held = self.sample if self.val is None else self.val.sample(max(64, self.val.block // 64))
                self.recorder = Recorder(place, self.sample, held)
        for rows in self.sources if self.val is None else [*self.sources, self.val]:
            rows.hold(self.device)

    def run(self, began: float, callbacks: list[Callback], progress: bool) -> None:
        history, plan = self.history, self.plan
        began -= history.seconds[-1] if history else 0
        total, done = plan.epochs * plan.steps, len(history) * plan.steps
        try:
            with Bar(
                total, self._status, initial=done, unit="step", disable=not (progress and self.processes.leads)
            ) as bar:
                while len(history) < plan.epochs and not self._out_of_patience():
                    bar.set_description(f"epoch {len(history) + 1}/{plan.epochs}", refresh=False)
                    self._epoch(bar, began)
                    for callback in callbacks if self.processes.leads else ():
                        callback(self.vae, history)
                    self.processes.follow(self.vae.state_dict().values())
        finally:
            self.step.forget()
            if self.best is not None:
                self.vae.load_state_dict(self.best["weights"])
                history.best_epoch = self.best["epoch"]
        self._finish()

    def _epoch(self, bar: Bar, began: float) -> None:
        vae, plan, step, epoch = self.vae, self.plan, self.step, len(self.history)
        order = self.seed + (epoch + 1) * 1_000_003  # shared; each process then draws its own noise
        step.totals.zero_()
        step.attach()
        taken = 0
        with (
            seeded(order + 1 + self.processes.rank, self.device),
            running(vae, training=True, bf16=plan.bf16),
            mode(vae.encoder, not plan.only),
        ):
            for batch in self.sources[epoch % len(self.sources)].epoch(plan.batch_size, order, self.processes.share):
                with uninterrupted():
                    step.step(batch, epoch * plan.steps + min(taken, plan.steps - 1))
                taken += 1
                bar.update()
                if taken % 256 == 0 and step.streak >= DIVERGED:
                    break
        loss, kl, count, skipped = step.totals.tolist()
        never = not count and epoch + 1 == plan.epochs
        if step.streak >= DIVERGED or skipped >= max(DIVERGED, taken / 2) or never:
            raise FloatingPointError(
                f"training diverged in epoch {epoch + 1}: the loss or its gradient was not finite in {skipped:.0f} "
                f"of {taken} steps, which were skipped, so the weights are finite. Try a new model with a lower lr "
                "or precision='float32', and check your own parts for logs, roots and scales that can reach zero"
            )

        val_loss = self._loss(self.val)
        watched = val_loss if self.watched is self.val else self._loss(self.watched)
        with uninterrupted():
            means = (loss / count, kl / count) if count else (math.nan, math.nan)
            self.history.append(means[0], val_loss, means[1], time.perf_counter() - began, int(skipped))
            if watched < (self.best["loss"] if self.best else math.inf):
                weights = {name: tensor.clone() for name, tensor in vae.state_dict().items()}
                self.best = {"epoch": epoch + 1, "loss": watched, "weights": weights}
            self._write(self._record)

    def _loss(self, rows: Rows | None) -> float:
        """The −ELBO of held-out rows, under the same noise at every epoch. Few rows get more draws."""
        if rows is None:
            return math.nan
        draws = max(1, min(16, 512 // len(rows)))
        total = self.step.totals.new_zeros(1)
        mine = torch.arange(len(rows))[self.processes.share]
        with seeded(self.seed + self.processes.rank, self.device):
            if len(mine):
                size = max(1, evaluation.capacity(self.vae) // draws)
                table = evaluation.per_row(
                    self.vae, rows.subset(mine), lambda batch: evaluation.estimates(self.vae, batch, draws), size
                )
                total += float((table[:, 2] - table[:, 1]).double().sum())
        self.processes.add(total)
        return float(total) / len(rows)

    def _out_of_patience(self) -> bool:
        since = max(self.best["epoch"] if self.best else 0, math.ceil(self.plan.warmup))
        return self.plan.patience is not None and len(self.history) - since >= self.plan.patience

    def _status(self) -> str:
        loss, _, count, _ = self.step.totals.tolist()
        val = self.history.val_loss[-1] if self.history else math.nan
        return (f"loss {loss / count:.2f}" if count else "") + ("" if math.isnan(val) else f", val {val:.2f}")

    def _record(self, recorder: Recorder) -> None:
        # The checkpoint comes last: a run killed before it repeats the epoch, and writes the same files.
        recorder(self.vae, self.history)
        state = {
            "seed": self.seed,
            "config": self.config,
            "history": self.history.rows(),
            "weights": self.vae.state_dict(),
            "optimizer": self.step.optim.get_state(),
            "streak": float(self.step.streak),
            "best": self.best,
        }
        checkpoint.save(recorder.folder, state)

    def _write(self, action: Callable[[Recorder], Any]) -> None:
        """A full disk is no reason to lose the training, so it is reported, and tried again next epoch."""
        try:
            if self.recorder is not None:
                action(self.recorder)
        except OSError as error:
            warnings.warn(
                f"epoch {len(self.history)} was not recorded ({error}); the model in memory is whole, and "
                "vae.save can write it elsewhere",
                stacklevel=2,
            )

    def _finish(self) -> None:
        self._write(lambda recorder: recorder.charts(self.vae, self.history))
        if self.best is not None:
            self._write(lambda recorder: saving.save(self.vae, recorder.folder / folder.MODEL))
        if skipped := sum(self.history.skipped):
            warnings.warn(f"{skipped} steps were skipped: their loss or gradient was not finite", stacklevel=5)
        with seeded(self.seed, self.device):
            z = self.vae.embed(self.sample.pick(slice(256)))
        if len(z) >= 20 and len(self.history) * self.plan.steps >= 200 and not evaluation.active_units(z):
            warnings.warn(
                "the posterior has collapsed: no latent is active, so the model ignores z. Try a longer warmup "
                "or a lower beta; or the columns may be independent",
                stacklevel=5,
            )
