"""The processes that train one model together, as under `torchrun`. Alone, every method does nothing."""

import atexit
import importlib
import os
from collections.abc import Iterable
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ..runtime import first_tensor

if "RANK" in os.environ and dist.is_available():
    # Torch imports this module late, and its default arguments then keep the default group alive for good. The
    # group's threads would outlive the interpreter, and now and then abort its exit. Now there is no group to keep.
    importlib.import_module("torch.distributed.nn.functional")

#: For the default group, another with a long timeout. A group that outlives its destruction can abort the exit.
_patient_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def choose_device(requested: str | torch.device | None, model: torch.nn.Module) -> torch.device:
    """The requested device. By default the model's own, or CUDA if that is the CPU and there is a GPU."""
    if requested is None:
        requested = present = first_tensor(model).device
        # Under torchrun, `vae.cuda()` has put the model of every process on the first GPU.
        crowded = (
            present == torch.device("cuda", 0) and int(os.environ.get("LOCAL_RANK", 0)) < torch.cuda.device_count()
        )
        if (present.type == "cpu" and torch.cuda.is_available()) or (crowded and "LOCAL_RANK" in os.environ):
            requested = "cuda"
    try:
        device = torch.device(requested)
        if device.type == "cuda" and device.index is None and "LOCAL_RANK" in os.environ:
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            if device.index >= (count := torch.cuda.device_count()):
                raise RuntimeError(f"each process needs a GPU, and this machine has {count}: start fewer, or use 'cpu'")
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise ValueError(f"device={requested!r} is not available: {str(error).splitlines()[0]}") from None


class Processes:
    """Joins the default process group, and starts it if `torchrun` launched this process."""

    def __init__(self, device: torch.device):
        self.device = device
        launched = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
        if launched and not dist.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        joined = dist.is_available() and dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self.leads = self.rank == 0
        self.share = slice(self.rank, None, self.size)  #: this process's part of any sequence

    def wait_for_leader(self) -> None:
        """Wait for as long as the leader's callbacks and files take. A wait in NCCL would end after ten minutes."""
        if self.size > 1:
            world = dist.group.WORLD
            if world not in _patient_groups:
                _patient_groups[world] = dist.new_group(backend="gloo", timeout=timedelta(days=7))
            dist.barrier(_patient_groups[world])

    def add(self, tensor: Tensor) -> None:
        """Replace the tensor by its sum over the processes."""
        if self.size > 1:
            dist.all_reduce(tensor)

    def follow(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor by the leader's."""
        for tensor in tensors if self.size > 1 else ():
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, 0)
            tensor.detach().copy_(dense)

    def number(self, value: int) -> int:
        """The leader's value."""
        if self.size == 1:
            return value
        tensor = torch.tensor(value, device=self.device)
        self.follow([tensor])
        return int(tensor)

    def content(self, value: bytes) -> bytes:
        """The leader's bytes, so that the other machines need not see its disk."""
        if self.size == 1:
            return value
        length = self.number(len(value))
        if not length:
            return b""
        tensor = torch.frombuffer(bytearray(value if self.leads else length), dtype=torch.uint8).to(self.device)
        self.follow([tensor])
        return tensor.cpu().numpy().tobytes()
