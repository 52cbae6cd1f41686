"""Faster routes on the CPU to results that PyTorch already defines."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Torch's default, MKL, leaves AVX-512 unused on AMD processors. With AVX2 alone it is ahead of oneDNN.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and _ONEDNN and torch.cpu._is_avx512_bf16_supported()


def _is_large(x: Tensor, weight: Tensor) -> bool:
    """Whether `x @ weight.T` is a float32 product on the CPU, large enough to repay a detour."""
    return (
        x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.layout == weight.layout == torch.strided
        and weight.ndim == 2
        and x.numel() * weight.shape[0] >= 2**22
    )


def _is_large_product(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether a recorded operation is a product that `_is_large`, with at most a bias added."""
    if op not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) or kwargs:
        return False
    *bias, left, right = args
    return _is_large(left, right.t()) and all(b.shape == right.shape[1:] for b in bias)


def is_onednn_product(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether `onednn_linear` should compute a recorded operation."""
    return _ONEDNN and _is_large_product(op, args, kwargs)


def is_faster_transposed(op: Any, args: Any, kwargs: Any) -> bool:
    """MKL shares a wide product badly among its threads: with AVX2, its transpose takes up to a third less time.

    That pays only where the result may stay transposed in memory, as it may under a compiler.
    """
    is_shared = torch.get_num_threads() > 1 and torch.backends.mkl.is_available()
    return is_shared and _is_large_product(op, args, kwargs) and args[-1].shape[1] >= 2.5 * len(args[-2])


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without autograd. On an AMD processor with AVX-512 it is twice as fast as MKL."""
    bias = None if bias is None else bias.contiguous()
    if not weight.t().is_contiguous():  # oneDNN is slow on anything but a dense matrix or its transpose
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def fast_products() -> AbstractContextManager[Any]:
    """A block in which every large `F.linear` that needs no gradient goes through oneDNN, if that is faster here."""
    return _FastProducts() if _ONEDNN else nullcontext()


class _FastProducts(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and not torch.is_grad_enabled() and _is_large(*args[:2]):
            return onednn_linear(*args)
        return func(*args, **(kwargs or {}))
