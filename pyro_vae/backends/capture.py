"""Records the tensor operations of a function, so that they can run again without Pyro or autograd."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from ..runtime import seeded


@contextmanager
def rehearsal(state: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """A block after which the generators and the tensors in `state` are as they were."""
    before = [(tensor, tensor.clone()) for tensor in state]
    with seeded(0, device):
        yield
    with torch.no_grad():
        for tensor, value in before:
            tensor.copy_(value)


def record(function: Callable, inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Run `function`, which returns nothing and works in place, and give its operations for inputs like these.

    They use the very tensors that the function closed over, so they see the weights change, and they draw
    fresh noise.
    """
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    try:
        module = make_fx(lambda *tensors: function(*tensors) or ())(*inputs)
    except RuntimeError as error:
        if "tracing tensor" not in str(error):
            raise
        raise ValueError(
            "the model or a part reads a tensor's value in Python: remove its capturable = True"
        ) from error
    # An unused draw still moves the generator.
    module.graph.eliminate_dead_code(lambda node: node.is_impure() or is_random(node.target))
    return module


def addresses(value: Any) -> set[int]:
    """Where the memory of each tensor in a nested value begins. Views give the address of their base."""
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(value) if isinstance(leaf, Tensor)}


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
