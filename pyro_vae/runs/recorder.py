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
from ..runtime import seeded
from ..training.history import COLUMNS, History
from ..training.holdout import HeldOut
from ..training.launch import Launch
from ..training.loop import Loop
from ..training.plan import Plan, make_plan
from . import checkpoint, folder, migrations, saving
from .pictures import Drawing, Pictures
from .writer import Contents, Writer

CHART_SECONDS = 30  #: between redrawings of the charts, each of which can take longer than an epoch of small data


@contextmanager
def recorded(launch: Launch, run_dir: PathLike, resume: bool) -> Iterator[Loop]:
    """The loop of a run that is kept in a folder, ready to run. No weight changes until every check has passed."""
    with ExitStack() as stack:
        writer = None
        if launch.processes.leads:
            writer = stack.enter_context(Writer(stack.enter_context(folder.claim(run_dir, resume))))
            stack.callback(writer.wait)  # also after Ctrl-C, and before the lock is given up
        saved = checkpoint.load(writer.folder if writer else None, launch.processes, launch.data) if resume else None
        with ExitStack() as undo:  # what a refused call must take back
            if saved:
                migrations.keep_choices(launch.model, saved["config"]["model"]["arguments"], undo)
                migrations.keep_conditioning(launch.model, saved["config"]["model"]["arguments"], undo)
            loop, config = _checked_loop(launch, saved)
            undo.pop_all()
        recorder = writer and Recorder(loop, writer, run_dir, config, finished=bool(saved and saved["finished"]))
        if saved:
            loop.set_state(saved)
        else:
            if recorder:  # a folder that cannot be written is found before the model changes
                files.write(recorder.path / folder.CONFIG, recorder.encoded_config)
            loop.start()
        resumed, saved = saved is not None, None  # it holds a second copy of the weights
        if recorder:
            recorder.before_run(resumed)
        try:
            yield loop
            if recorder:
                recorder.after_run()
        finally:
            loop.record = loop.flush = lambda: None  # or the two would keep each other alive, and the model


def _checked_loop(launch: Launch, saved: dict[str, Any] | None) -> tuple[Loop, dict[str, Any]]:
    """The loop and its configuration. Raises an error if there is a `saved` run, and this call is not that run's."""
    data, request = launch.data, launch.request
    columns = {"columns": data.rows.schema.columns, "context_columns": data.rows.schema.context_columns}
    names = {key: found and list(map(str, found)) for key, found in columns.items()}
    config: dict[str, Any] = {"model": saving.describe(launch.model), "data": data.description | names}
    config["stated"] = request.stated()
    if saved:
        before = saved["config"]
        checkpoint.compare({key: before[key] for key in ("model", "data")}, config)
        # The run keeps its plan, whatever today's defaults are. Only what a caller stated must agree.
        rows, _, stop = data.split(HeldOut(*saved["held_out"]))
        asked = asdict(make_plan(request, launch.tracer(), rows, stop is not None))
        stated = {*before["stated"], *request.stated(), *(["batch_size"] if rows.batch_size else [])}
        planned = asdict(Plan(**before["training"]))
        checkpoint.compare({key: value for key, value in planned.items() if key in stated}, asked)
    loop = launch.loop(saved)
    config |= {
        "training": asdict(loop.plan),
        "optimizer": loop.trainer.optim.describe(),
        "device": str(loop.device),
        "processes": loop.processes.size,
        "torch": str(torch.__version__),
    }
    if saved:
        checkpoint.compare({"optimizer": saved["config"]["optimizer"]}, config)
    return loop, config


class Recorder:
    """Writes a loop's files. Only the leading process has one.

    Args:
        finished: The folder holds the whole of a run that has ended.
    """

    def __init__(self, loop: Loop, writer: Writer, run_dir: PathLike, config: dict[str, Any], *, finished: bool):
        self.loop, self.writer, self.run_dir, self.config, self.finished = loop, writer, run_dir, config, finished
        self.path = loop.history.run_dir = writer.folder
        self.encoded_config = folder.encode_config(run_dir, config, self.path)
        self.charts_due = 0.0  # in the run's seconds
        loop.record, loop.flush = self.after_epoch, writer.wait

    def before_run(self, resumed: bool) -> None:
        loop = self.loop
        if self.finished:
            print(f"the run in {self.path} had finished: the model has its weights, untrained further", file=sys.stderr)
        elif self.path != Path(self.run_dir).expanduser():
            print(f"{self.run_dir} holds an earlier run: this one is in {self.path}", file=sys.stderr)
        with seeded(loop.seed, loop.device):
            examples = loop.sample if loop.val is None else loop.val.sample(max(64, loop.val.block // 64))
        self.pictures = Pictures(loop.model, loop.sample, examples)
        if resumed and not self.finished:  # it may have been killed between its checkpoint and its other files
            self._write({folder.CONFIG: self.encoded_config} | self._results(), self.pictures.sheets(len(loop.history)))

    def after_epoch(self) -> None:
        history = self.loop.history
        drawings = self.pictures.sheets(len(history))
        if history.seconds[-1] >= self.charts_due:
            drawings |= self.pictures.charts(history)
            self.charts_due = history.seconds[-1] + CHART_SECONDS
        # The checkpoint comes first, so that a model without one is never a run that was merely killed.
        self._write(self._checkpoint(finished=False) | self._results(), drawings)

    def after_run(self) -> None:
        contents, charts = self._results(), self.pictures.charts(self.loop.history)
        if self.finished:
            contents = {name: content for name, content in contents.items() if not (self.path / name).exists()}
            charts = {name: chart for name, chart in charts.items() if not (self.path / name).exists()}
        self._write(contents, charts)
        if self.writer.wait() and not self.finished:
            self._write(self._checkpoint(finished=True), {})

    def _checkpoint(self, finished: bool) -> Contents:
        state = self.loop.get_state() | {"config": self.config, "finished": finished}
        return {folder.CHECKPOINT: checkpoint.encode(state)}

    def _results(self) -> Contents:
        return {folder.MODEL: saving.encode(self.loop.model), folder.METRICS: _metrics(self.loop.history)}

    def _write(self, contents: Contents, drawings: dict[str, Drawing]) -> None:
        pictures: Contents = {}
        try:
            for name, drawing in drawings.items():
                with seeded(0, self.loop.device):  # the same noise at every epoch
                    pictures[name] = drawing().encode()
        finally:  # a picture that fails must not cost the weights
            self.writer.write(contents | pictures, len(self.loop.history))


def _metrics(history: History) -> bytes:
    named = history.named_losses()
    lines: list[tuple[Any, ...]] = [("epoch", *COLUMNS, *named)]
    lines += [(k + 1, *row, *(values[k] for values in named.values())) for k, row in enumerate(history.rows())]
    return "".join(",".join(map(str, line)).replace("nan", "") + "\n" for line in lines).encode()
