"""Zuko's autoregressive flows, with size checks, and inverses that spare time or memory."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import zuko
from torch import Tensor, nn
from zuko.flows import MaskedAutoregressiveTransform
from zuko.transforms import AutoregressiveTransform, ComposedTransform
from zuko.utils import broadcast, unpack

from ..limits import MAX_LAYERS, integer, reserve, sizes

MAX_FLOW_LATENT = 1024


def autoregressive(
    latent: int, transforms: int, hidden_features: Sequence[int], bins: int | None = None, **options: Any
) -> zuko.flows.Flow:
    """A MAF or, with `bins`, a spline flow, that starts as the standard normal."""
    integer("latent, with a flow,", latent, 1, MAX_FLOW_LATENT)
    transforms = integer("transforms", transforms, 1, MAX_LAYERS)
    hidden = sizes("hidden_features", hidden_features)
    outputs = 2 if bins is None else 3 * integer("bins", bins, 2, 256) - 1
    context = options.get("context", 0)
    widths = (latent + context, *hidden, latent * outputs) if latent > 1 or context else (1, outputs)
    reserve(transforms * sum(a * b for a, b in pairwise(widths)), transforms * len(widths))

    options = {"transforms": transforms, "hidden_features": hidden, **options}
    flow = zuko.flows.MAF(latent, **options) if bins is None else zuko.flows.NSF(latent, bins=bins, **options)
    # The names of these buffers are in saved files, and Zuko's own differ between its versions.
    flow.base = zuko.lazy.UnconditionalDistribution(
        zuko.distributions.DiagNormal, loc=torch.zeros(latent), scale=torch.ones(latent), buffer=True
    )
    for transform in flow.transform.transforms:
        for parameter in transform.hyper[-1].parameters() if hasattr(transform, "hyper") else transform.phi:
            nn.init.zeros_(parameter)
    for layer in flow.modules():
        if isinstance(layer, zuko.nn.MaskedLinear):
            layer.mask = layer.mask.to(layer.weight.dtype)  # or each pass would convert it
    return flow


def with_fast_sampling(
    flow: zuko.flows.Flow, context: Tensor | None, limit: float | None = None
) -> zuko.distributions.NormalizingFlow:
    """The distribution of a flow made by `autoregressive`.

    With a `limit`, its networks see no value beyond that, so that one large draw cannot make the next larger still.
    """
    distribution = flow(context)
    distribution.transform.transforms = [
        _Incremental(lazy, plain.meta, context, limit) if isinstance(plain, AutoregressiveTransform) else plain
        for lazy, plain in zip(flow.transform.transforms, distribution.transform.transforms, strict=True)
    ]
    return distribution


class _Incremental(AutoregressiveTransform):
    """Inverts by computing each hidden unit once, as soon as the features that it sees are known.

    Zuko runs the whole network again for each feature.
    """

    def __init__(
        self, lazy: MaskedAutoregressiveTransform, meta: Callable, context: Tensor | None, limit: float | None
    ):
        super().__init__(meta if limit is None else lambda x: meta(x.clamp(-limit, limit)), lazy.passes)
        self.lazy, self.context, self.limit = lazy, context, limit

    def _inverse(self, y: Tensor) -> Tensor:
        # What follows writes in place and reads the masks' values, which neither autograd nor a tracer can follow.
        if torch.is_grad_enabled() or torch.jit.is_tracing() or y.is_meta:
            return super()._inverse(y)
        with torch._C.DisableTorchFunction():  # a verb's look at each of these many small calls would double their time
            return self._invert_in_place(y)

    def _invert_in_place(self, y: Tensor) -> Tensor:
        lazy = self.lazy
        # A unit's degree is how many features must be known before it. Sorted by degree, the units that
        # become ready together are a slice, and so are their inputs.
        given = 0 if self.context is None else self.context.shape[-1]  # these inputs are known from the start
        degree = torch.cat([lazy.order + 1, lazy.order.new_zeros(given)])
        order = degree.argsort(stable=True)
        features = order[given:]
        layers, ends = [], [list(range(given, given + lazy.passes + 1))]
        for linear in list(lazy.hyper)[::2]:
            last = linear is lazy.hyper[-1]
            degree = lazy.order.repeat_interleave(lazy.total) if last else (linear.mask.long() * degree).amax(1)
            inputs, order = order, degree.argsort(stable=True)
            layers.append(((linear.mask * linear.weight)[order][:, inputs], linear.bias[order, None]))
            ends.append(degree.bincount(minlength=lazy.passes).cumsum(0).tolist())

        if self.context is not None:
            y, context = broadcast(y, self.context, ignore=1)
        target = y.reshape(-1, y.shape[-1]).T[features]
        units = [
            target.new_empty(size, target.shape[1]) for size in (given + len(target), *(len(b) for _, b in layers))
        ]
        if given:
            units[0][:given] = context.reshape(-1, given).T
        for known in range(lazy.passes):
            for k, (weight, bias) in enumerate(layers):
                ready = slice(ends[k + 1][known - 1] if known else 0, ends[k + 1][known])
                seen = ends[k][known]
                out = torch.addmm(bias[ready], weight[ready, :seen], units[k][:seen], out=units[k + 1][ready])
                if k + 1 < len(layers):
                    out.relu_()
            target[known] = x = lazy.univariate(*unpack(out.T, lazy.shapes)).inv(target[known])
            units[0][given + known] = x if self.limit is None else x.clamp(-self.limit, self.limit)
        return target[lazy.order].T.reshape(y.shape)


def with_lean_inverse(transform: ComposedTransform) -> ComposedTransform:
    """The same transform, whose inverse takes the memory of one network pass to differentiate."""
    transform.transforms = [
        _Implicit(plain.meta, plain.passes) if isinstance(plain, AutoregressiveTransform) else plain
        for plain in transform.transforms
    ]
    return transform


class _Implicit(AutoregressiveTransform):
    """Finds the inverse without gradients, and differentiates it as the fixed point that it is.

    Zuko keeps a network pass for each feature, which takes gigabytes when a VampPrior scores a batch.
    """

    def _inverse(self, y: Tensor) -> Tensor:
        with torch.no_grad():
            x = super()._inverse(y)
        if not torch.is_grad_enabled():
            return x
        return _FixedPoint.apply(self.meta(x.requires_grad_()).inv(y), x, self.passes)


class _FixedPoint(torch.autograd.Function):
    """Gives g(x), which equals x, the gradient of the solution of x = g(x).

    The Jacobian J of g is strictly triangular, so the series I + J + J² + ... ends after `passes` terms.
    """

    @staticmethod
    def forward(ctx: Any, image: Tensor, x: Tensor, passes: int) -> Tensor:
        ctx.save_for_backward(image, x)
        ctx.passes = passes
        return image.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        image, x = ctx.saved_tensors
        total = grad
        for _ in range(ctx.passes - 1):
            total = grad + torch.autograd.grad(image, x, total, retain_graph=True)[0]
        return total, None, None
