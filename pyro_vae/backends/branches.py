"""Spreads recorded operations over streams, so that a CUDA graph runs the independent ones side by side.

One kernel of a VAE's step fills a fraction of a large GPU. The prior need not wait for the decoder, nor a
layer's backward pass for the weight gradient of the one before.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .capture import addresses


def computes(op: Any) -> bool:
    """Whether the target of a node does work on the device, as a view does not."""
    return not getattr(op, "is_view", True)


class Done(NamedTuple):
    """The end of an operation."""

    time: int  #: a guess, in which every operation takes one unit
    lane: int
    event: Any


class Branches(fx.Interpreter):
    """One run, which forks from the stream `main` and joins it again.

    Operations are ordered by the memory that they touch. Every result is kept to the end, so an address
    means one tensor and its views.
    """

    def __init__(self, module: fx.GraphModule, main: Any, lanes: Sequence[Any]):
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False
        self.main, self.lanes = main, lanes
        self.free = [0] * len(lanes)  # the time at which each lane has done its work
        self.written: dict[int, Done] = {}
        self.read: dict[int, list[Done]] = defaultdict(list)

    def __call__(self, *inputs: Any) -> None:
        for lane in self.lanes:
            lane.wait_stream(self.main)
        try:
            self.run(*inputs)
        finally:
            for lane in self.lanes:
                self.main.wait_stream(lane)

    def call_function(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not computes(op):
            return op(*args, **kwargs)
        touched = addresses((args, kwargs))
        # A batch norm changes its running statistics, though its schema does not say so.
        changed = touched if op._schema.is_mutable or "batch_norm" in op.name() else set()
        earlier = [self.written[address] for address in touched & self.written.keys()]
        earlier += [done for address in changed for done in self.read.pop(address, ())]
        ready = max((done.time for done in earlier), default=0)
        # Of the lanes on which it could start soonest, the busiest: the others may suit an earlier start.
        lane = min(range(len(self.lanes)), key=lambda k: (max(self.free[k], ready), -self.free[k]))
        latest = {done.lane: done for done in sorted(earlier, key=lambda done: done.time) if done.lane != lane}
        stream = self.lanes[lane]
        with torch.cuda.stream(stream):
            for done in latest.values():
                stream.wait_event(done.event)
            result = op(*args, **kwargs)
            self.free[lane] = max(self.free[lane], ready) + 1
            done = Done(self.free[lane], lane, stream.record_event())
        for address in touched:
            self.read[address].append(done)
        self.written |= dict.fromkeys(changed | (addresses(result) - touched), done)
        return result
