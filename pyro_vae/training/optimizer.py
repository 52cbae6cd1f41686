"""Optimizers behind Pyro's interface, which no non-finite gradient gets past."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor, nn

from ..nets import Net
from .plan import Plan

EPSILON = 1e-8


def _kernel_can_skip(tensor: Tensor) -> bool:
    """Whether torch's fused Adam obeys `found_inf` and `grad_scale` on this device. On MPS, older ones ignore both."""
    return tensor.device.type in ("cpu", "cuda", "meta")


class AdamW(PyroOptim):
    """Torch's fused AdamW kernel, with the plan's decay and clipping.

    The kernel clips, and skips a non-finite step, without a wait for the device. It is called directly, with
    one step count for all the weights: `torch.optim.AdamW` spends a fifth of a small model's step on its own.
    """

    def __init__(self, model: nn.Module, weights: list[nn.Parameter], grads: list[Tensor], plan: Plan):
        self.plan = plan
        self.count = torch.zeros((), dtype=torch.float32, device=weights[0].device)
        # A CUDA graph or a compiler would freeze a Python number.
        self.lr: Any = torch.zeros_like(self.count) if self.count.is_cuda or plan.compiled else 0.0
        self.moments = [[torch.zeros_like(weight) for weight in weights] for _ in range(2)]
        decayed = {p for net in model.modules() if isinstance(net, Net) for p in net.parameters() if p.ndim > 1}
        self.weights, self.decays = weights, [plan.weight_decay if weight in decayed else 0.0 for weight in weights]
        tensors: list[Any] = [weights, grads, *self.moments]
        self.groups: list[Any] = [
            (decay, [[column[k] for k in members] for column in tensors])
            for decay, wanted in ((plan.weight_decay, True), (0.0, False))
            if (members := [k for k, weight in enumerate(weights) if (weight in decayed) == wanted])
        ]

    def set_lr(self, lr: float) -> None:
        self.lr = self.lr.fill_(lr) if isinstance(self.lr, Tensor) else lr

    @torch.no_grad()
    def __call__(self, norm: Tensor, finite: Tensor) -> None:  # type: ignore[override]
        """Update the weights from their gradients, whose norm is `norm`, unless `finite` is false."""
        plan = self.plan
        assert plan.betas and plan.clip
        excess = (norm / plan.clip).clamp_(min=1).float()
        skip: Tensor | None = (~finite).float()
        self.count += finite
        # Given a scale, the kernel writes every gradient back. On the CPU, looking first is no wait.
        scale = None if excess.is_cpu and excess == 1 else excess
        if not _kernel_can_skip(norm):
            if not finite:
                return
            for _, (_, grads, *_) in self.groups:
                torch._foreach_div_(grads, float(excess))
            scale = skip = None
        for decay, columns in self.groups:
            torch._fused_adamw_(  # type: ignore[call-overload]
                *columns,
                [],
                [self.count] * len(columns[0]),
                lr=self.lr,
                beta1=plan.betas[0],
                beta2=plan.betas[1],
                weight_decay=decay,
                eps=EPSILON,
                amsgrad=False,
                maximize=False,
                grad_scale=scale,
                found_inf=skip,
            )

    @torch.no_grad()
    def spelled_out(self, grads: Sequence[Tensor], norm: Tensor, finite: Tensor) -> None:
        """The same update from these gradients, as plain operations that a compiler can fuse with their neighbours."""
        assert self.plan.betas and self.plan.clip
        self.count += finite
        (beta1, beta2), count, taken = self.plan.betas, self.count.clamp(min=1), finite.to(norm.dtype)
        correction = (1 - beta2**count).sqrt()
        scalars = [
            taken,
            (self.plan.clip / norm).clamp(max=1),
            taken * self.lr,
            taken * self.lr * correction / (1 - beta1**count),
            EPSILON * correction,
            taken * (1 - beta1),
            taken * (1 - beta2),
        ]
        # Stacked, they are computed once. Inductor would otherwise repeat their powers and roots for each weight.
        taken, shrink, rate, stride, epsilon, new_mean, new_square = torch.stack([s.to(norm.dtype) for s in scalars])
        for weight, grad, mean, square, decay in zip(self.weights, grads, *self.moments, self.decays, strict=True):
            grad = torch.where(taken > 0, grad * shrink, 0)
            mean += new_mean * (grad - mean)
            square += new_square * (grad * grad - square)
            weight.copy_(weight * (1 - rate * decay) - stride * mean / (square.sqrt() + epsilon))

    def describe(self) -> dict[str, Any]:
        return {}  # the plan says it all

    def get_state(self) -> dict[str, Any]:
        return {"count": self.count, "moments": self.moments}

    def set_state(self, state_dict: dict[str, Any]) -> None:
        self.count.copy_(state_dict["count"])
        for ours, saved in zip(self.moments, state_dict["moments"], strict=True):
            for moment, value in zip(ours, saved, strict=True):
                moment.copy_(value)


class UserOptimizer(PyroOptim):
    """The caller's torch optimizer, as it is. Skipping a step takes a wait for the device, except with a fused Adam."""

    def __init__(self, make: Callable, weights: list[nn.Parameter]):
        self.inner: Any = make(list(weights))
        if not isinstance(self.inner, torch.optim.Optimizer):
            raise TypeError(f"optimizer must return a torch optimizer, not a {type(self.inner).__name__}")

    def __call__(self, norm: Tensor, finite: Tensor) -> None:  # type: ignore[override]
        inner = self.inner
        fused = type(inner) in (torch.optim.Adam, torch.optim.AdamW) and all(g["fused"] for g in inner.param_groups)
        if fused and _kernel_can_skip(norm):
            inner.found_inf = (~finite).float()  # as torch's GradScaler tells it to skip
            inner.step()
        elif finite:
            inner.step()

    def describe(self) -> dict[str, Any]:
        """The optimizer's class, and those of its settings that are plain values."""
        settings = {key: value for key, value in self.inner.defaults.items() if isinstance(value, (int, float, tuple))}
        return {"class": type(self.inner).__name__, **settings}

    def get_state(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def set_state(self, state_dict: dict[str, Any]) -> None:
        self.inner.load_state_dict(state_dict)
