"""Keeps a run in a folder, and finds there the run that a call resumes."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from .. import files
from ..files import PathLike
from ..inference.tracer import Tracer
from ..runtime import seeded
from ..training.history import COLUMNS, History
from ..training.holdout import HeldOut, TrainingData
from ..training.loop import Loop
from ..training.plan import make_plan
from ..training.processes import Processes
from ..training.request import Request
from . import checkpoint, folder, migrations, saving
from .pictures import Drawing, Pictures
from .writer import Contents, Writer

CHART_SECONDS = 30  #: between redrawings of the charts, each of which can take longer than an epoch of small data


class RunFolder:
    """The `run_dir` of one call of `fit`. Only the leading process has a `path`, and writes."""

    def __init__(self, run_dir: PathLike, resume: bool):
        self.run_dir, self.resume = run_dir, resume
        self.path: Path | None = None
        self.saved: dict[str, Any] | None = None
        self.finished = False  # the folder holds the whole of a run that has ended
        self.config: dict[str, Any] = {}
        self.charts_due = 0.0  # in the run's seconds

    @contextmanager
    def claim(self, processes: Processes) -> Iterator[None]:
        self.processes = processes
        with ExitStack() as stack:
            if processes.leads:
                self.path = stack.enter_context(folder.claim(self.run_dir, self.resume))
                self.writer = stack.enter_context(Writer(self.path))
                stack.callback(self.wait)  # also after Ctrl-C, and before the lock is given up
            self.undo = stack.enter_context(ExitStack())  # what a refused call must take back
            yield

    def saved_state(self, tracer: Tracer, data: TrainingData, request: Request) -> dict[str, Any] | None:
        columns = {"columns": data.rows.schema.columns, "context_columns": data.rows.schema.context_columns}
        names = {key: found and list(map(str, found)) for key, found in columns.items()}
        self.saved = saved = checkpoint.load(self.path, self.processes, data) if self.resume else None
        if saved:
            migrations.keep_conditioning(tracer.model, saved["config"]["model"]["arguments"], self.undo)
        self.config = {
            "model": saving.describe(tracer.model),
            "data": data.description | names,
            "stated": request.stated(),
        }
        if saved:
            before = saved["config"]
            checkpoint.compare({key: before[key] for key in ("model", "data")}, self.config)
            # The run keeps its plan, whatever today's defaults are. Only what a caller stated must agree.
            rows, _, stop = data.split(HeldOut(*saved["held_out"]))
            asked = asdict(make_plan(request, tracer, rows, stop is not None))
            stated = {*before["stated"], *request.stated(), *(["batch_size"] if rows.batch_size else [])}
            checkpoint.compare({key: value for key, value in before["training"].items() if key in stated}, asked)
        return saved

    def check(self, loop: Loop) -> None:
        self.config |= {
            "training": asdict(loop.plan),
            "optimizer": loop.trainer.optim.describe(),
            "device": str(loop.device),
            "processes": loop.processes.size,
            "torch": str(torch.__version__),
        }
        if self.saved:
            checkpoint.compare({"optimizer": self.saved["config"]["optimizer"]}, self.config)
            self.finished = self.saved["finished"]
        elif self.path is not None:
            files.write(self.path / folder.CONFIG, folder.encode_config(self.run_dir, self.config, self.path))

    def before_run(self, loop: Loop) -> None:
        resumed, self.saved = self.saved is not None, None
        self.undo.pop_all()
        loop.history.run_dir = self.path
        if self.path is None:
            return
        if self.finished:
            print(f"the run in {self.path} had finished: the model has its weights, untrained further", file=sys.stderr)
        elif self.path != Path(self.run_dir).expanduser():
            print(f"{self.run_dir} holds an earlier run: this one is in {self.path}", file=sys.stderr)
        with seeded(loop.seed, loop.device):
            examples = loop.sample if loop.val is None else loop.val.sample(max(64, loop.val.block // 64))
        self.pictures = Pictures(loop.model, loop.sample, examples)
        if resumed and not self.finished:  # it may have been killed between its checkpoint and its other files
            config: Contents = {folder.CONFIG: folder.encode_config(self.run_dir, self.config, self.path)}
            self._write(loop, config | self._results(loop), self.pictures.sheets(len(loop.history)))

    def after_epoch(self, loop: Loop) -> None:
        if self.path is None:
            return
        history = loop.history
        drawings = self.pictures.sheets(len(history))
        if history.seconds[-1] >= self.charts_due:
            drawings |= self.pictures.charts(history)
            self.charts_due = history.seconds[-1] + CHART_SECONDS
        # The checkpoint comes first, so that a model without one is never a run that was merely killed.
        self._write(loop, self._checkpoint(loop, finished=False) | self._results(loop), drawings)

    def after_run(self, loop: Loop) -> None:
        if self.path is None:
            return
        contents, charts = self._results(loop), self.pictures.charts(loop.history)
        if self.finished:
            contents = {name: content for name, content in contents.items() if not (self.path / name).exists()}
            charts = {name: chart for name, chart in charts.items() if not (self.path / name).exists()}
        self._write(loop, contents, charts)
        if self.writer.wait() and not self.finished:
            self._write(loop, self._checkpoint(loop, finished=True), {})

    def wait(self) -> None:
        if self.path is not None:
            self.writer.wait()

    def _checkpoint(self, loop: Loop, finished: bool) -> Contents:
        return {folder.CHECKPOINT: checkpoint.encode(loop.get_state() | {"config": self.config, "finished": finished})}

    def _results(self, loop: Loop) -> Contents:
        return {folder.MODEL: saving.encode(loop.model), folder.METRICS: _metrics(loop.history)}

    def _write(self, loop: Loop, contents: Contents, drawings: dict[str, Drawing]) -> None:
        pictures: Contents = {}
        try:
            for name, drawing in drawings.items():
                with seeded(0, loop.device):  # the same noise at every epoch
                    pictures[name] = drawing().encode()
        finally:  # a picture that fails must not cost the weights
            self.writer.write(contents | pictures, len(loop.history))


def _metrics(history: History) -> bytes:
    lines = [("epoch", *COLUMNS), *((epoch, *row) for epoch, row in enumerate(history.rows(), 1))]
    return "".join(",".join(map(str, line)).replace("nan", "") + "\n" for line in lines).encode()
