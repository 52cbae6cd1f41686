"""Records the tensor operations of a function, so that they can run again without Pyro or autograd."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ..runtime import seeded

aten = torch.ops.aten


@contextmanager
def rehearsal(state: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """A block after which the generators and the tensors in `state` are as they were."""
    before = [(tensor, tensor.detach().clone()) for tensor in state]
    try:
        with seeded(0, device):
            yield
    finally:
        for tensor, value in before:
            tensor.detach().copy_(value)


def record(function: Callable, inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Run `function`, which returns nothing and works in place, and give its operations for inputs like these.

    They use the very tensors that the function closed over, so they see the weights change, and they draw
    fresh noise. Each node's `meta["val"]` has the shape, dtype and device of its result.
    """
    recorder = _Recorder(inputs)
    with recorder:
        function(*inputs)
    recorder.graph.output(())
    # An unused draw still moves the generator.
    recorder.graph.eliminate_dead_code(lambda node: node.is_impure() or is_random(node.target))
    return fx.GraphModule(recorder.lasting, recorder.graph)


class _Recorder(TorchDispatchMode):
    """Builds the graph that torch's `make_fx` would. That also imports the compiler, and takes seconds in all."""

    def __init__(self, inputs: Sequence[Tensor]):
        super().__init__()
        self.graph, self.nodes = fx.Graph(), WeakIdKeyDictionary()
        self.lasting: dict[str, Tensor] = {}
        self.literals: set[fx.Node] = set()  # those that follow from numbers written in the code
        for k, tensor in enumerate(inputs):
            self._note(tensor, self.graph.placeholder(f"input_{k}"))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, only to turn that off

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_literal = op is aten.lift_fresh.default
        op = aten.lift_fresh_copy.default if is_literal else op  # so that no run can change the next one's literal
        node = self.graph.call_function(op, *fx.node.map_aggregate((args, kwargs), self._node))
        sources = node.all_input_nodes
        if is_literal or (sources and self.literals.issuperset(sources) and not is_random(op)):
            self.literals.add(node)
        if torch.Tag.data_dependent_output in op.tags and any(
            source.op != "get_attr" and source not in self.literals for source in sources
        ):
            raise ValueError("the model or a part reads a tensor's value in Python: remove its capturable = True")
        result = op(*args, **kwargs)
        self._note(result, node)
        return result

    def _node(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in self.nodes:
            name = f"lasting_{len(self.lasting)}"
            self.lasting[name] = value
            self._note(value, self.graph.get_attr(name))
        return self.nodes[value]

    def _note(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self.nodes[result] = node
            node.meta["val"] = torch.empty((), dtype=result.dtype, device=result.device).expand(result.shape)
        elif isinstance(result, (list, tuple)):
            pieces = [self.graph.call_function(operator.getitem, (node, k)) for k in range(len(result))]
            for value, piece in zip(result, pieces, strict=True):
                self._note(value, piece)
            node.meta["val"] = [piece.meta.get("val") for piece in pieces]


def addresses(value: Any) -> set[int]:
    """Where the memory of each tensor in a nested value begins. Views give the address of their base."""
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(value) if isinstance(leaf, Tensor)}


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
