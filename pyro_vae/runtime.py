"""Process-wide state that the library borrows for a while, and always gives back."""

import functools
import inspect
import random
import signal
import threading
import traceback
import warnings
from annotationlib import Format
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from itertools import chain
from typing import Any

import numpy as np
import pyro
import torch
from pyro.poutine.runtime import _DIM_ALLOCATOR, _PYRO_STACK
from torch import Tensor, nn
from torch.distributions import Distribution

CPU = torch.device("cpu")

#: What the caller gave to `torch.set_default_device`, while `cpu_by_default` has put that aside.
callers_device: ContextVar[torch.device] = ContextVar("callers_device", default=CPU)

#: Whether the built-in networks compute in bf16. Only a training step may be that coarse.
uses_bf16: ContextVar[bool] = ContextVar("uses_bf16", default=False)

#: Whether those in train mode drop units. The mode alone cannot tell: a module starts in it, and NUTS needs a fixed
#: density.
uses_dropout: ContextVar[bool] = ContextVar("uses_dropout", default=False)

#: Whether `model` and `guide` put their weights into Pyro's parameter store. Stock SVI finds them there. The verbs
#: have no need of it, and it would keep every model alive.
uses_param_store: ContextVar[bool] = ContextVar("uses_param_store", default=True)

#: Pyro's handlers, its validation and the random generators each exist once in a process, so threads take turns.
turn = threading.RLock()


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    """Give a variable a value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def signature(function: Callable) -> inspect.Signature:
    """That of a user's function, whose annotations may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def cpu_by_default[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Marks a public function. Indices, seeds and results belong on the CPU, whatever torch's default device is."""

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> R:
        if (device := torch.get_default_device()) == CPU:
            return function(*arguments, **options)
        with setting(callers_device, device), CPU:
            return function(*arguments, **options)

    return wrapper


def on_its_device(model: nn.Module) -> AbstractContextManager[Any]:
    """A block that runs the model. If torch has a default device at all, that is then the model's.

    A user's part may rely on it, and `torch.as_tensor`, which Zuko calls, would move tensors to any other.
    """
    anchor = first_tensor(model)
    return nullcontext() if torch.as_tensor(anchor.new_empty(0)).device == anchor.device else anchor.device


def is_ours(thing: Any) -> bool:
    """Whether this library defines the class or function, or the object's class. A user's subclass is not ours."""
    return str(getattr(thing, "__module__", "")).startswith("pyro_vae.")


def warn(message: str) -> None:
    """Give a warning that points at the user's own line."""
    stack = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in stack)
    inside = ("pyro_vae", "contextlib")
    warnings.warn(message, stacklevel=next((k for k, name in enumerate(packages, 1) if name not in inside), 2))


@contextmanager
def isolated() -> Iterator[None]:
    """Run Pyro apart from other threads and from the caller's handlers and plates.

    Validation is off, since it reads scalars from the device. The data is checked once instead.
    """
    with turn:
        handlers, plates, validating = _PYRO_STACK[:], _DIM_ALLOCATOR._stack, Distribution._validate_args
        _PYRO_STACK[:], _DIM_ALLOCATOR._stack = [], []
        try:
            with pyro.validation_enabled(False):
                yield
        finally:
            _PYRO_STACK[:], _DIM_ALLOCATOR._stack = handlers, plates
            # Pyro overwrites torch's flag with its own on the way out, and the two can differ.
            Distribution.set_default_validate_args(validating)


@contextmanager
def mode(module: nn.Module, training: bool) -> Iterator[None]:
    """Set train or eval mode, then give each submodule its own mode back. What its user froze stays in eval mode."""
    before = [(child, child.training) for child in module.modules()]
    frozen = list(_frozen(module)) if training else []
    module.train(training)
    for child in frozen:
        child.eval()
    try:
        yield
    finally:
        for child, was_training in before:
            child.__dict__["training"] = was_training


def _frozen(parent: nn.Module) -> Iterator[nn.Module]:
    """The submodules in eval mode whose weights are all frozen, and batch norms that were put in it on their own."""
    for child in parent.children():
        trained = {True} if child.training else {weight.requires_grad for weight in child.parameters()}
        if trained == {False} or (parent.training and not child.training and keeps_statistics(child)):
            yield child
        else:
            yield from _frozen(child)


def keeps_statistics(module: nn.Module) -> bool:
    """Whether it learns in the forward pass, as a batch norm does."""
    return getattr(module, "track_running_stats", False)


@contextmanager
def exact_convolutions() -> Iterator[None]:
    """Turn off TF32, with which cuDNN's float32 convolutions keep only ten bits."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as stack:
        for kind in (cudnn.conv, cudnn.rnn):
            stack.callback(setattr, kind, "fp32_precision", kind.fp32_precision)
        # Torch has an older switch as well. Reading it, as `cudnn.flags` does, raises unless all three agree.
        with suppress(RuntimeError):
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield


@contextmanager
def running(module: nn.Module, *, training: bool | None = False, bf16: bool = False) -> Iterator[None]:
    """The setting in which every verb runs, whatever the caller's gradient mode or autocast.

    With `training=None`, gradients and each module's mode stay as the caller has set them.
    """
    device = first_tensor(module).device.type
    # glibc hands back to the system, and then faults in again, any block larger than the largest that it
    # has seen freed, up to 32 MB. Freeing one such block, never touched, saves a fifth of a step's time.
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device=CPU)
    with ExitStack() as stack:
        stack.enter_context(isolated())
        if training is not None:
            stack.enter_context(mode(module, training))
            stack.enter_context(torch.set_grad_enabled(training))
        for variable, value in ((uses_bf16, bf16), (uses_dropout, training is not False), (uses_param_store, False)):
            stack.enter_context(setting(variable, value))
        if torch.amp.is_autocast_available(device):
            stack.enter_context(torch.autocast(device, enabled=False))
        if device == "cuda":
            stack.enter_context(exact_convolutions())
        yield


def first_tensor(module: nn.Module) -> Tensor:
    """The module's first floating tensor, which tells its device and dtype."""
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Draw from `seed` inside, and leave the generators of torch, NumPy and Python where they were."""
    with turn, ExitStack() as stack:
        stack.callback(pyro.util.set_rng_state, pyro.util.get_rng_state())
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C until the block ends, so that it never lands in half an update or half a plate."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    held: list[Any] = []

    def hold(*arguments: Any) -> None:
        if held:  # a second Ctrl-C does not wait
            handler(*held.pop())
        held.append(arguments)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        handler(*held.pop())
