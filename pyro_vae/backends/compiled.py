"""Hands recorded operations to Inductor, torch's compiler, which fuses the small ones."""

import operator
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..runtime import CPU, warn
from .capture import record, rehearsal
from .kernels import is_faster_transposed, is_onednn_product, onednn_linear
from .replay import FixedMemory

aten = torch.ops.aten

# Inductor takes oneDNN's own operator only with constant weights, but leaves an operator of ours alone.
_linear = torch.library.custom_op("pyro_vae::linear", onednn_linear, mutates_args=())
_linear.register_fake(lambda x, weight, bias=None: x.new_empty(len(x), len(weight)))


class Compiled(FixedMemory):
    """The compiling back end for a CPU. What it does not compile, it replays."""

    def record(self, function: Callable, inputs: tuple[Tensor, ...]) -> Callable:
        if not self.fuses(len(inputs[0])):
            return super().record(function, inputs)
        with rehearsal(self.state(), CPU):
            compiled = try_to_compile(record(function, inputs), inputs)
        self.compiles = compiled is not None
        return compiled or function


def try_to_compile(module: fx.GraphModule, inputs: Sequence[Tensor]) -> Callable | None:
    """The compiled function, which has run once. If that fails, a warning and None. Either way `module` is used up."""
    try:
        compiled = compile_graph(module, inputs)
        compiled(*inputs)  # some faults show only now, and a GPU tunes its kernels
        return compiled
    except Exception as error:  # Inductor and the compilers raise many kinds
        cause = f"{type(error).__name__}: {str(error).strip()[:300]}"
    warn(f"the step could not be compiled, so training goes on without that ({cause})")
    return None


def has_compiler() -> bool:
    """Whether the C++ compiler is there that Inductor looks for."""
    return bool(shutil.which(os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))))


def compile_graph(module: fx.GraphModule, inputs: Sequence[Tensor]) -> Callable:
    """The same function, compiled. Inductor keeps the result on disk, and finds it there for an equal graph."""
    from torch._inductor import compile  # slow to import

    _route_products(module.graph)
    lasting = _lift_tensors(module)
    for node in module.graph.nodes:  # Inductor chooses its own strides, so the recorded ones must not bind it
        node.meta.clear()
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
    module.recompile()
    options = {
        "cpp_wrapper": inputs[0].is_cpu,  # a CUDA graph spares a GPU the Python between kernels
        "fallback_random": True,  # so that the noise is that of the plain step
        "compile_threads": 1,  # more would start a pool of processes, which outlives the run
    }
    with torch.no_grad():
        compiled = compile(module, [*inputs, *lasting], options)
    return torch.no_grad()(lambda *inputs: compiled(*inputs, *lasting))


def _lift_tensors(module: fx.GraphModule) -> list[Tensor]:
    """Turn the tensors that the graph holds into further inputs. Inductor would take them for constants."""
    graph = module.graph
    last = graph.find_nodes(op="placeholder")[-1]
    found: dict[Any, tuple[fx.Node, Tensor]] = {}
    for node in graph.find_nodes(op="get_attr"):
        tensor = operator.attrgetter(node.target)(module)
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if key not in found:
            with graph.inserting_after(last):
                last = graph.placeholder(f"lasting_{len(found)}")
            found[key] = last, tensor.detach()
        node.replace_all_uses_with(found[key][0])
        graph.erase_node(node)
    for name in [*module._parameters, *module._buffers]:
        delattr(module, name)
    return [tensor for _, tensor in found.values()]


def _route_products(graph: fx.Graph) -> None:
    """Send each large float32 product the faster way: through oneDNN, or through MKL as its transpose."""

    def call(op: Any, *arguments: Any) -> fx.Node:
        return graph.call_function(op, arguments)

    for node in list(graph.nodes):
        recorded = node.target, fx.node.map_arg(node.args, lambda arg: arg.meta.get("val")), node.kwargs
        if not (is_onednn_product(*recorded) or is_faster_transposed(*recorded)):
            continue
        *bias, left, right = node.args
        with graph.inserting_before(node):
            if is_onednn_product(*recorded):
                found = call(torch.ops.pyro_vae.linear.default, left, call(aten.t.default, right), *bias)
            else:
                found = call(aten.mm.default, call(aten.t.default, right), call(aten.t.default, left))
                found = call(aten.t.default, found)
                found = call(aten.add.Tensor, found, *bias) if bias else found
        found.meta = node.meta
        node.replace_all_uses_with(found)
        graph.erase_node(node)
