"""The data of a run, and which of its rows are set aside."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data import Arrays, Rows
from ..data.loaders import Stream
from ..data.opening import looks_like_y
from ..data.survey import survey
from ..inference.tracer import Tracer
from ..runtime import warn
from .plan import advice_for
from .request import Request


class HeldOut(NamedTuple):
    """Positions in the data. Either may be empty."""

    val: Tensor  #: the fraction that the caller asked for
    stop: Tensor  #: those that early stopping watches, if the caller did not ask for it
    trained: bool = False  #: whether an earlier fit trained on the rows whose loss would be reported


class TrainingData:
    """The `data` and `val` of a call, with every row checked."""

    def __init__(self, tracer: Tracer, data: Any, val: Any):
        if isinstance(val, Real) and not 0 < float(val) < 1:
            raise ValueError(f"val must be data, or a fraction between 0 and 1, not {val!r}")
        self.rows = rows = tracer.open(data)
        shape = rows.schema.shape
        if isinstance(rows, Arrays) and rows.lacked_axis and len(shape) > 1 and tuple(rows.x.shape[1:]) == shape:
            raise ValueError(
                f"the whole of the data has the model's shape, {shape}, but shape is that of one row: build the VAE "
                f"with shape={shape[1:]}, or give a single row a leading axis"
            )
        if val is not None and looks_like_y(val, rows):
            raise ValueError("val, the second argument of fit, looks like labels: pass them in a pair, fit((x, y))")
        masks: Any = (rows.schema.domain.trainable(batch.x) for batch in rows.batches(rows.chunk))
        if rows.schema.layout is not None and (first := next(masks)) is not None:
            self.rows = rows = rows.subset(torch.cat([first, *masks]).nonzero().flatten().cpu())
        self.survey = survey(rows)
        self.val: Rows | None = None
        self.val_count = 0  # of the rows of `data`
        self.description: dict[str, Any] = {
            "rows": len(rows),
            "checksum": self.survey.checksum,
            "batches": rows.ordering(),
            "val": None,
        }
        if isinstance(val, Real):
            if len(rows) < 2:
                raise ValueError("val cannot be a fraction of a single row")
            self.val_count = min(len(rows) - 1, max(1, round(float(val) * len(rows))))
            self.description["val"] = f"{self.val_count} of the rows"
        elif val is not None:
            self.val = tracer.open(val, schema=rows.schema)
            checksum = survey(self.val).checksum
            self.description["val"] = f"{len(self.val)} rows with the checksum {checksum}"

    def hold_out(self, request: Request, tracer: Tracer) -> HeldOut:
        """Set aside the rows with the lowest keys, so that the same data keeps its split in any order and any fit."""
        val, rest = self.val_count, len(self.rows) - self.val_count
        stop = 0 if advice_for(tracer, rest, request.only)["patience"] is None else request.rows_to_stop_by(rest)
        if (val or stop) and isinstance(self.rows, Stream) and not self.survey.repeatable:
            raise ValueError(
                "this stream differs from one reading to the next, so no rows can be set aside from it: "
                "pass epochs, and give val as data of its own"
            )
        untrained = tracer.model.untrained_rows.get(self.survey.identity(), len(self.rows))
        if untrained:
            val = min(val, untrained)
            stop = min(stop, untrained - val) or stop
        elif val:
            warn(
                "an earlier fit trained on all of these rows, so none is truly held out, and val_loss is left NaN: "
                "give val rows of its own, or the same fraction in the first fit"
            )
        order = torch.from_numpy(np.argsort(self.survey.keys, kind="stable") if val or stop else np.zeros(0, np.int64))
        return HeldOut(order[:val].clone(), order[val : val + stop].clone(), not untrained and self.val is None)

    def trained_on(self, held: HeldOut) -> Tensor:
        """The positions of the rows that are not set aside."""
        return torch.ones(len(self.rows), dtype=torch.bool).index_fill_(0, torch.cat(held[:2]), False).nonzero()[:, 0]

    def split(self, held: HeldOut) -> tuple[Rows, Rows | None, Rows | None]:
        """The rows to train on, those of `val`, and those that were set aside to stop by."""
        val, stop = (self.rows.subset(positions) if len(positions) else None for positions in held[:2])
        return self.rows.subset(self.trained_on(held)), val if self.val is None else self.val, stop
