"""What a recorded step would skip or freeze: the Python inside a model."""

import inspect
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import zuko
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..runtime import is_ours

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_IGNORED = vars(nn.Module()).keys() - {"training"} | {"_past"}

#: The classes of torch and Zuko that the built-in parts are made of.
_PLAIN_LAYERS = {
    *(nn.Sequential, nn.ModuleList, nn.ParameterList, nn.Identity, nn.Flatten, nn.Unflatten, nn.LayerNorm, nn.ReLU),
    *(nn.ModuleDict, nn.ParameterDict, nn.SiLU),
    *(zuko.flows.MAF, zuko.flows.NSF, zuko.flows.MaskedAutoregressiveTransform, zuko.flows.ElementWiseTransform),
    *(zuko.lazy.LazyComposedTransform, zuko.lazy.UnconditionalDistribution),
    *(zuko.nn.MLP, zuko.nn.Linear, zuko.nn.MaskedMLP, zuko.nn.MaskedLinear),
}


def is_capturable(module: nn.Module, *, vouched: bool = False) -> bool:
    """Whether the module, as it is now, only computes with tensors.

    The library's own classes do. Of a user's it is known only by `capturable = True`, which vouches for its submodules.
    """
    declared = getattr(module, "capturable", vouched or _is_known(module))
    vouches = vouched or hasattr(module, "capturable")
    return (
        bool(declared)
        and "forward" not in vars(module)
        and all(is_capturable(child, vouched=vouches) for child in module.children())
    )


def is_built_in(model: nn.Module) -> bool:
    """Whether the model holds no code of a user's."""
    return all(map(_is_known, model.modules()))


def _is_known(module: nn.Module) -> bool:
    return is_ours(module) or type(module) in _PLAIN_LAYERS


def has_hooks(model: nn.Module) -> bool:
    """Whether any hook would run in the model's forward or backward pass."""
    own = any(getattr(holder, name, None) for holder in (*model.modules(), *model.parameters()) for name in _HOOKS)
    return own or any(getattr(torch_module, "_global" + name) for name in _HOOKS)


def snapshot(model: nn.Module, ignored: tuple[str, ...] = ()) -> list[Any]:
    """A value that changes whenever a module, a tensor's memory or an attribute does, but not with the weights."""
    found: list[Any] = []
    for module in model.modules():
        found.append((id(module), type(module)))
        for name, value in vars(module).items():
            if name not in _IGNORED and not (module is model and name in ignored):
                found.extend(_leaves(value))
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            found.extend(_leaves(tensor))
    return found


def _leaves(value: Any, depth: int = 4) -> Iterator[Any]:
    if value is None or isinstance(value, (int, str)):
        yield value
    elif isinstance(value, Tensor):
        yield id(value) if value.is_sparse else (value.data_ptr(), value.shape, value.dtype)
    elif isinstance(value, (float, np.generic)):
        yield repr(value)  # NaN would differ from itself
    elif isinstance(value, np.ndarray) and value.size <= 10_000:
        yield zlib.crc32(value.tobytes())
    elif depth and isinstance(value, (tuple, list, set, dict)) and len(value) <= 1000:
        yield len(value)
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item, depth - 1)
    elif depth and hasattr(value, "__dict__") and not (callable(value) or inspect.ismodule(value)):
        yield from _leaves(vars(value), depth - 1)
    else:
        yield id(value)
