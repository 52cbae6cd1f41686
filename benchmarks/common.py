"""Interleaved timing, and the header of every report."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch

from pyro_vae.backends.kernels import has_bf16
from pyro_vae.runtime import CPU


def header(*packages: str, device: torch.device = CPU) -> None:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    gpu = f"{torch.cuda.get_device_name(device)}, " if device.type == "cuda" else ""
    print(f"{gpu}{cpu}, {os.cpu_count()} cores, {torch.get_num_threads()} threads, bf16: {has_bf16(device)}")
    print(", ".join(f"{name} {version(name)}" for name in ("torch", "pyro-ppl", "zuko", *packages)), end="\n\n")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def interleave(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each contender's figure in each round. Taking turns spreads the machine's moods evenly."""
    table = [{name: measure() for name, measure in contenders.items()} for _ in range(rounds)]
    return {name: [row[name] for row in table] for name in contenders}


def spread(values: list[float], digits: int = 2) -> str:
    """The median, and the range."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratios(slow: list[float], fast: list[float]) -> list[float]:
    return [a / b for a, b in zip(slow, fast, strict=True)]
