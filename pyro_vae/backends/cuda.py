"""Runs recorded operations on a GPU, and launches all of a step's kernels at once as a CUDA graph."""

import warnings
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .base import Backend, signature
from .branches import Branches, computes
from .capture import record, rehearsal
from .compiled import try_to_compile

LANES = 6  #: the streams over which a graph branches
BRANCH_BYTES = 2**30  #: branching keeps all of a step's results. With more than this, its kernels fill the GPU anyway


class CudaGraphs(Backend):
    """The back end for a GPU. Work is launched as one graph once its recording has proved to allow that."""

    def __init__(self, state: Callable[[], Iterable[Tensor]], compiles: bool):
        super().__init__(state, compiles)
        self.graphs: dict[Any, Graph] = {}
        self.self_contained = False  # whether the latest `compute` was

    def record(self, function: Callable, inputs: tuple[Tensor, ...]) -> Callable:
        compiled = None
        if self.fuses(len(inputs[0])):
            with rehearsal(self.state(), inputs[0].device):
                compiled = try_to_compile(record(function, inputs), inputs)
            self.compiles = compiled is not None
        return Recording(function, inputs, self.state(), compiled)

    def compute(self, function: Callable, *inputs: Tensor) -> None:
        route = self._route(function, inputs)
        route(*inputs)
        self.self_contained = isinstance(route, Recording) and route.self_contained

    def launch(self, function: Callable, *inputs: Tensor, key: Any) -> None:
        key = (key, *signature(inputs))
        if key in self.graphs:
            self.graphs[key](function, inputs)
            return
        function(*inputs)
        if self.self_contained:
            self.graphs[key] = Graph(beside=self.graphs.values())

    def forget(self) -> None:
        super().forget()
        self.graphs = {}  # left to the garbage collector, a graph could break a later capture


class Recording:
    """The recorded operations of `function`, or their `compiled` form.

    Capturing these, and not the function, keeps two things out of a CUDA graph that would break it: the
    copying of Python numbers to the device, and autograd's ties to the stream of an earlier pass.

    Attributes:
        self_contained: Whether they neither wait for the device nor draw on the CPU, as a graph requires.
    """

    def __init__(
        self, function: Callable, inputs: tuple[Tensor, ...], state: Iterable[Tensor], compiled: Callable | None
    ):
        with rehearsal(state, inputs[0].device):
            self.module = record(function, inputs)
            results = [node.meta.get("val") for node in self.module.graph.nodes if computes(node.target)]
            size = sum(result.nbytes for result in tree_leaves(results) if isinstance(result, Tensor))
            self.forward, self.branches = compiled or self.module.forward, compiled is None and size <= BRANCH_BYTES
            before = torch.get_rng_state()
            self.self_contained = not self._waits(inputs) and torch.equal(before, torch.get_rng_state())

    def __call__(self, *inputs: Tensor) -> None:
        self._run(inputs, torch.cuda.is_current_stream_capturing())  # outside a graph, branches only cost time

    @torch.no_grad()
    def _run(self, inputs: tuple[Tensor, ...], branch: bool) -> None:
        if branch and self.branches:
            device = inputs[0].device
            lanes = [_stream(device, lane) for lane in range(1, LANES + 1)]
            Branches(self.module, torch.cuda.current_stream(device), lanes)(*inputs)
        else:
            self.forward(*inputs)

    def _waits(self, inputs: tuple[Tensor, ...]) -> bool:
        before = torch.cuda.get_sync_debug_mode()
        try:
            with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
                torch.cuda.set_sync_debug_mode("error")
            self._run(inputs, branch=True)  # which also warms up the lanes
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode(before)
        return False


class Graph:
    """Calls a function once as the warm-up that a capture needs, and from then on replays its kernels.

    It shares its memory with the graphs `beside` it, so the function must leave its results in older tensors.
    """

    def __init__(self, beside: Iterable[Graph]):
        self.pool: Any = next((other.pool for other in beside), None) or torch.cuda.graph_pool_handle()
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[Tensor] = []

    def __call__(self, function: Callable, inputs: tuple[Tensor, ...]) -> None:
        if self.graph is not None:
            for slot, tensor in zip(self.inputs, inputs, strict=True):
                slot.copy_(tensor)
            self.graph.replay()
            return
        self.inputs = [tensor.clone() for tensor in inputs]
        main, side = torch.cuda.current_stream(inputs[0].device), _stream(inputs[0].device, 0)
        side.wait_stream(main)
        with torch.cuda.stream(side):
            function(*self.inputs)
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as a loader's that pins memory, may go on using CUDA.
            with torch.cuda.graph(graph, self.pool, side, capture_error_mode="thread_local"):
                function(*self.inputs)
        main.wait_stream(side)
        self.graph = graph


@cache
def _stream(device: torch.device, number: int) -> torch.cuda.Stream:
    """Captures reuse their streams, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
