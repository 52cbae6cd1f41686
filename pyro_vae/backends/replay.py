"""Replays recorded operations on the CPU in fixed memory.

Since every result keeps its address, a replay makes no views and, for most operations, allocates nothing.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_map_only

from ..runtime import CPU
from .base import Backend
from .capture import addresses, is_random, record, rehearsal
from .kernels import is_onednn_product, onednn_linear

aten = torch.ops.aten


class FixedMemory(Backend):
    """The back end for a CPU."""

    def record(self, function: Callable, inputs: tuple[Tensor, ...]) -> Callable:
        return Replay(function, inputs, self.state())


class Replay:
    """The recorded operations of `function`. Making it changes neither the generator nor the tensors in `state`."""

    def __init__(self, function: Callable, inputs: tuple[Tensor, ...], state: Iterable[Tensor]):
        self.inputs = [tensor.clone() for tensor in inputs]
        self.calls: list[Callable] = []
        with rehearsal(state, CPU):
            module = record(function, self.inputs)
            _merge_casts(module.graph)
            self._lay_out(module)

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> None:
        for slot, tensor in zip(self.inputs, inputs, strict=True):
            slot.copy_(tensor)
        for call in self.calls:
            call()

    @torch.no_grad()
    def _lay_out(self, module: fx.GraphModule) -> None:
        """Run the graph once, and give each result memory that an earlier one no longer needs."""
        values: dict[fx.Node, Any] = {}
        inputs, memory = iter(self.inputs), _Memory()
        uses = {node: len(node.users) for node in module.graph.nodes}
        for node in module.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(inputs)
            elif node.op == "get_attr":
                values[node] = tree_map_only(Tensor, Tensor.detach, operator.attrgetter(node.target)(module))
            elif node.op == "call_function":
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = self._place(node.target, args, kwargs, memory)
                memory.hold(values[node], 1)
                for source in (*node.all_input_nodes, node):
                    uses[source] -= source is not node
                    if not uses[source] and source.op == "call_function":
                        memory.hold(values[source], -1)

    def _place(self, op: Any, args: Any, kwargs: Any, memory: _Memory) -> Any:
        """Add the call that computes one operation, if it needs one, and return where its result will be."""
        if torch.Tag.inplace_view in getattr(op, "tags", ()):  # such as squeeze_, which must not run twice
            op = getattr(getattr(aten, op.overloadpacket.__name__[:-1]), op._overloadname)
        result = op(*args, **kwargs)
        if op is operator.getitem:
            return result
        if addresses(result) <= addresses((args, kwargs)):  # in place, or else a view, which needs no call
            if op._schema.is_mutable:
                self.calls.append(partial(op._op, *args, **kwargs))
            return result
        slots = tree_map_only(Tensor, memory.take, result)
        _store(slots, lambda: result)
        self.calls.append(_call(op, args, kwargs, slots))
        return slots


class _Memory:
    """Blocks that are handed out again once nothing that is still needed points into them."""

    def __init__(self) -> None:
        self.blocks: dict[int, torch.UntypedStorage] = {}
        self.holders: dict[int, int] = defaultdict(int)
        self.free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)

    def take(self, like: Tensor) -> Tensor:
        size = like.untyped_storage().nbytes()
        block = self.free[size].pop() if self.free[size] else torch.UntypedStorage(size)
        if size:
            self.blocks[block.data_ptr()] = block
        return like.new_empty(0).set_(block, 0, like.shape, like.stride())

    def hold(self, value: Any, change: int) -> None:
        for address in addresses(value) & self.blocks.keys():
            self.holders[address] += change
            if not self.holders[address]:
                self.free[self.blocks[address].nbytes()].append(self.blocks[address])


def _call(op: Any, args: Any, kwargs: Any, slots: Any) -> Callable:
    """The cheapest call that leaves the operation's results in `slots`."""
    if op in (aten._to_copy.default, aten.clone.default):
        return partial(slots.copy_, args[0])
    if op is aten.relu.default:  # its own out variant allocates and copies
        return partial(torch.clamp_min, args[0], 0, out=slots)
    if is_onednn_product(op, args, kwargs):
        *bias, left, right = args
        return partial(_store, slots, partial(onednn_linear, left, right.t(), *bias))
    # An operation that also changes an argument, as RReLU does its noise, is called as it was recorded.
    if isinstance(slots, Tensor) and not op._schema.is_mutable:
        if call := _bound(op, args, kwargs, slots):
            return call
        signature = [(a.name, a.type) for a in op._schema.arguments]
        for variant in (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()):
            *others, last = variant._schema.arguments
            if last.is_out and [(a.name, a.type) for a in others] == signature:
                return partial(variant._op, *args, **kwargs, **{last.name: slots})
    return partial(_store, slots, partial(op._op, *args, **kwargs))


def _bound(op: Any, args: Any, kwargs: Any, slot: Tensor) -> Callable | None:
    """The operation through torch's Python binding, which costs a third as much, if that gives the same result."""
    name = op.overloadpacket.__name__
    function = getattr(torch._C._VariableFunctions, name, None)
    if function is None or is_random(op):
        return None
    if name in ("add", "sub", "mul", "div") and slot.dtype in (torch.float32, torch.float64):
        args = [slot.new_tensor(a) if isinstance(a, (int, float)) else a for a in args]  # or each call would wrap it
    trial = torch.empty_like(slot)
    try:
        function(*args, **kwargs, out=trial)
    except TypeError, RuntimeError:
        return None
    same = trial.shape == slot.shape and torch.equal(trial.nan_to_num(), slot.nan_to_num())
    return partial(function, *args, **kwargs, out=slot) if same else None


def _store(slots: Any, compute: Callable) -> None:
    results = compute()
    for slot, result in [(slots, results)] if isinstance(slots, Tensor) else zip(slots, results, strict=True):
        if slot is not None:
            slot.copy_(result)


def _merge_casts(graph: fx.Graph) -> None:
    """Let `copy_` convert a gradient from bf16 by itself, which saves a pass over it."""
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, source = node.args[:2]
        if source.target is aten._to_copy.default and source.meta["val"].dtype == torch.float32:
            origin = source.args[0]
            if origin.meta["val"].dtype == torch.bfloat16 and target.op == "get_attr" and len(source.users) == 1:
                node.update_arg(1, origin)
                graph.erase_node(source)
