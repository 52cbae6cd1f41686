"""Process-wide state that the library borrows for a while, and always gives back."""

import random
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

CPU = torch.device("cpu")

#: True while a verb runs: `model` and `guide` then keep out of Pyro's parameter store, and the built-in
#: parts use their fast kernels. At any other time they are plain PyTorch.
in_verb: ContextVar[bool] = ContextVar("in_verb", default=False)

#: True while the built-in networks are to compute in bf16.
in_bf16: ContextVar[bool] = ContextVar("in_bf16", default=False)


@contextmanager
def setting(variable: ContextVar[bool], value: bool) -> Iterator[None]:
    """Give a flag a value for the length of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def unvalidated() -> Iterator[None]:
    """Turn off validation, which reads scalars from the device. The data is checked once instead."""
    # Pyro overwrites torch's flag with its own on the way out, and the two can differ.
    before = Distribution._validate_args
    try:
        with pyro.validation_enabled(False):
            yield
    finally:
        Distribution.set_default_validate_args(before)


@contextmanager
def mode(module: nn.Module, training: bool) -> Iterator[None]:
    """Set train or eval mode, then give each submodule its own mode back."""
    before = [(child, child.training) for child in module.modules()]
    module.train(training)
    try:
        yield
    finally:
        for child, was_training in before:
            child.__dict__["training"] = was_training


@contextmanager
def running(module: nn.Module, *, training: bool = False, bf16: bool = False) -> Iterator[None]:
    """The setting in which every verb runs, whatever the caller's gradient mode or autocast."""
    device = first_tensor(module).device.type
    # glibc hands back to the system, and then faults in again, any block larger than the largest that it
    # has seen freed, up to 32 MB. Freeing one such block, never touched, saves a fifth of a step's time.
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device=CPU)
    with ExitStack() as stack:
        stack.enter_context(mode(module, training))
        stack.enter_context(torch.set_grad_enabled(training))
        stack.enter_context(unvalidated())
        stack.enter_context(setting(in_verb, True))
        stack.enter_context(setting(in_bf16, bf16))
        if torch.amp.is_autocast_available(device):
            stack.enter_context(torch.autocast(device, enabled=False))
        if device == "cuda":  # cuDNN's float32 convolutions keep only ten bits by default
            convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
            stack.callback(setattr, convolutions, "fp32_precision", convolutions.fp32_precision)
            convolutions.fp32_precision = "ieee"
        yield


def first_tensor(module: nn.Module) -> Tensor:
    """A floating tensor with the module's device and dtype."""
    tensors = chain(module.parameters(), module.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Draw from `seed` inside, and leave the generators of torch, NumPy and Python where they were."""
    before = pyro.util.get_rng_state()
    backend = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
    if backend:
        device_before = backend.get_rng_state(device)
        backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        pyro.util.set_rng_state(before)
        if backend:
            backend.set_rng_state(device_before, device)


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
