"""How a VAE builds, calls, checks and initialises its three parts, whoever wrote them."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import zuko
from torch import Size, Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from .. import decoders, encoders, priors  # noqa: F401  (importing them registers the built-in parts)
from ..data import Batch, Schema
from ..distributions import observed
from ..limits import MAX_LATENT, allowance, integer
from ..registry import DECODERS, ENCODERS, NETS, PRIORS, Recipe, Spec
from ..runtime import first_tensor, running, seeded

KINDS = ("prior", "encoder", "decoder")
_MARK = "_weights_when_new"


def cast(part: nn.Module, value: Tensor, dtype: torch.dtype) -> Tensor:
    """`value` in the model's dtype, unless it is float64 and the part says `float64 = True`."""
    return value if value.dtype == torch.float64 and getattr(part, "float64", False) else value.to(dtype)


def call(part: nn.Module, value: Tensor, y: Tensor | None, dtype: torch.dtype) -> Distribution:
    """Call an encoder or decoder, with the context only if there is one."""
    value = cast(part, value, dtype)
    return part(value) if y is None else part(value, cast(part, y, dtype))


class Borrowed:
    """The encoder as a prior sees it: callable, but no submodule, so that its weights are saved once."""

    def __init__(self, encoder: nn.Module, context: int):
        self.encoder, self.context = encoder, context

    def __call__(self, x: Tensor, y: Tensor | None = None) -> Distribution:
        if self.context and y is None:
            y = x.new_zeros(len(x), self.context)
        return call(self.encoder, x, y, first_tensor(self.encoder).dtype)


def build(specs: dict[str, Any], latent: int | None, schema: Schema) -> tuple[dict[str, nn.Module], dict[str, Any]]:
    """The three parts, and a description of them and of `latent` with every default resolved."""
    shape, context = schema.shape, schema.classes or schema.context
    if isinstance(specs["net"], nn.Module):
        raise TypeError("net must be a name or a factory, not a module: encoder and decoder each build their own")
    net = specs["net"] or ("conv" if len(shape) in (2, 3) and math.prod(shape) > 2048 else "resmlp")
    recipes = {
        "encoder": Recipe(ENCODERS, specs["encoder"], shape),
        "decoder": Recipe(DECODERS, specs["decoder"], shape),
        "net": Recipe(NETS, net, shape),
    }
    given = {kind: specs[kind] for kind in KINDS if isinstance(specs[kind], nn.Module)}
    latent = integer("latent", _latent(given, schema) if latent is None else latent, 1, MAX_LATENT)
    offers = {"net": recipes["net"], "context": context, "missing": schema.missing}
    with allowance():
        encoder = recipes["encoder"](shape, latent, **offers)
        decoder = recipes["decoder"](latent, shape, **offers)
        prior, described = build_prior(specs["prior"], latent, schema, encoder)

    parts = {"prior": prior, "encoder": encoder, "decoder": decoder}
    anchor = first_tensor(nn.ModuleList(given.values()))  # the new parts join the given ones' device and dtype
    for kind, part in parts.items():
        adopt(part if kind in given else part.to(anchor))
    return parts, {"latent": latent, "prior": described} | {k: r.describe() for k, r in recipes.items()}


def build_prior(spec: Spec, latent: int, schema: Schema, encoder: nn.Module) -> tuple[nn.Module, dict[str, Any]]:
    """A prior for this encoder, and its description."""
    recipe = Recipe(PRIORS, spec, schema.shape)
    borrowed = Borrowed(encoder, schema.classes or schema.context)
    return recipe(latent, shape=schema.shape, encoder=borrowed), recipe.describe()


def _latent(given: dict[str, nn.Module], schema: Schema) -> int:
    """The number of latents that a given module implies or, with none, that suits the shape."""
    context = schema.classes or schema.context
    for kind, part in given.items():
        with _blaming(kind), running(part):
            if kind == "prior":
                return math.prod(part().event_shape)
            if kind == "encoder":
                x = first_tensor(part).new_zeros(2, *schema.shape)
                return math.prod(call(part, x, x.new_zeros(2, context) if context else None, x.dtype).event_shape)
        if isinstance(getattr(part, "latent", None), int):
            return part.latent  # type: ignore[return-value]
        first = next((layer for layer in part.modules() if isinstance(layer, nn.Linear)), None)
        if first is None:
            raise ValueError("pass latent: it cannot be read from this decoder")
        return first.in_features - context  # a guess, which `check` puts to the test
    return min(math.prod(schema.shape), 32)


@contextmanager
def _blaming(kind: str, expected: str = "") -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"the {kind} does not fit the model{expected}: {error}") from error


class _Widest(TorchFunctionMode):
    """Finds the most numbers that any intermediate result holds for one row."""

    rows, width = 7, 1  # few other axes have length seven

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.ndim and len(result) == self.rows:
            self.width = max(self.width, result.numel() // self.rows)
        return result


def check(model: nn.Module, latent: int, schema: Schema) -> int:
    """Pass a few rows through the parts, and raise an error for one that disagrees with the rest.

    Returns:
        The width of the widest result for one row, by which the verbs size their batches.
    """
    prior, encoder, decoder = (model.get_submodule(kind) for kind in KINDS)
    rows, context = _Widest.rows, schema.classes or schema.context
    z = first_tensor(model).new_zeros(rows, latent)
    y = z.new_zeros(rows, context) if context else None
    setting = f" (shape={schema.shape}, latent={latent}" + (f", a context of {context})" if context else ")")

    def expect(kind: str, found: Any, batch: tuple[int, ...], event: tuple[int, ...]) -> Distribution:
        if not isinstance(found, Distribution):
            raise ValueError(f"the {kind} must return a distribution, not a {type(found).__name__}")
        if (found.batch_shape, found.event_shape) != (Size(batch), Size(event)):
            raise ValueError(
                f"the {kind} gives batch shape {tuple(found.batch_shape)} and event shape "
                f"{tuple(found.event_shape)}, but the model{setting} needs {batch} and {event}: make the sizes "
                "agree, and wrap a distribution over single numbers in Independent"
            )
        return found

    with running(model), seeded(0, z.device), _Widest() as widest:
        with _blaming("decoder", setting):
            likelihood = expect("decoder", call(decoder, z, y, z.dtype), (rows,), schema.shape)
        x = z.new_ones(rows, *schema.shape)
        if schema.missing:
            observed(likelihood, x)
        with _blaming("encoder", setting):
            if not expect("encoder", call(encoder, x, y, z.dtype), (rows,), (latent,)).has_rsample:
                raise ValueError("the encoder's distribution must have rsample")
        with _blaming("prior", setting):
            expect("prior", prior(), (), (latent,)).log_prob(z)
    return max(widest.width, math.prod(schema.shape))


def _signature(part: nn.Module) -> float:
    return sum(float(p.detach().reshape(-1)[-1]) for p in part.parameters() if p.numel() and not p.is_meta)


def mark(part: nn.Module, *, new: bool) -> None:
    """Note a new part's weights, so that `is_new` can tell if they change, or that a part is new no more."""
    vars(part)[_MARK] = _signature(part) if new else None


def adopt(part: nn.Module) -> nn.Module:
    """Mark a part as new, unless it comes from another VAE."""
    if _MARK not in vars(part):
        mark(part, new=True)
    return part


def is_new(part: nn.Module) -> bool:
    """Whether the part was never initialised, trained (by stock SVI, say) or given a state dict."""
    return vars(part).get(_MARK) == _signature(part)


@torch.no_grad()
def initialize(part: nn.Module, sample: Batch, dtype: torch.dtype) -> None:
    """Show training rows to a part that has `initialize`, and their contexts if it names `y`."""
    hook = getattr(part, "initialize", None)
    # Zuko's mixture has a method of this name too, but it expects latents.
    if callable(hook) and not isinstance(part, zuko.mixtures.GMM):
        if sample.y is not None and "y" in inspect.signature(hook).parameters:
            hook = partial(hook, y=cast(part, sample.y, dtype))
        hook(cast(part, sample.x, dtype))
    mark(part, new=False)
