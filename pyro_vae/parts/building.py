"""From what a user passes to three parts that fit each other."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyro import poutine
from torch import Size, nn
from torch.distributions import Distribution

from ..data import Schema
from ..distributions import observed
from ..limits import MAX_LATENT, allowance, integer
from ..registry import DECODERS, ENCODERS, NETS, PRIORS, Recipe, Spec
from ..runtime import first_tensor, running, seeded
from .contract import KINDS, Borrowed, call
from .initializing import adopt


def build(specs: dict[str, Any], schema: Schema) -> tuple[dict[str, nn.Module], dict[str, Any]]:
    """The three parts, and a description of them and of `latent` with every default resolved."""
    shape, context = schema.shape, schema.y_width
    if isinstance(specs["net"], nn.Module):
        raise TypeError("net must be a name or a factory, not a module: encoder and decoder each build their own")
    net = specs["net"] or ("conv" if len(shape) in (2, 3) and math.prod(shape) > 2048 else "resmlp")
    recipes = {
        "encoder": Recipe(ENCODERS, specs["encoder"], shape),
        "decoder": Recipe(DECODERS, specs["decoder"], shape),
        "net": Recipe(NETS, net, shape),
    }
    given = {kind: specs[kind] for kind in KINDS if isinstance(specs[kind], nn.Module)}
    latent = integer("latent", _latent(given, schema) if specs["latent"] is None else specs["latent"], 1, MAX_LATENT)
    offers = {"net": recipes["net"], "context": context, "missing": schema.missing}
    with allowance():
        encoder = recipes["encoder"](shape, latent, **offers)
        decoder = recipes["decoder"](latent, shape, **offers)
        prior, described = build_prior(specs["prior"], latent, schema, encoder)

    parts = {"prior": prior, "encoder": encoder, "decoder": decoder}
    anchor = first_tensor(nn.ModuleList(given.values()))  # the new parts join the given ones' device and dtype
    for kind, part in parts.items():
        adopt(part if kind in given else part.to(anchor))
    check(parts, latent, schema)
    return parts, {"latent": latent, "prior": described} | {k: r.describe() for k, r in recipes.items()}


def build_prior(spec: Spec, latent: int, schema: Schema, encoder: nn.Module) -> tuple[nn.Module, dict[str, Any]]:
    """A prior for this encoder, and its description."""
    recipe = Recipe(PRIORS, spec, schema.shape)
    borrowed = Borrowed(encoder, schema.y_width)
    return recipe(latent, shape=schema.shape, encoder=borrowed), recipe.describe()


def _latent(given: dict[str, nn.Module], schema: Schema) -> int:
    """The number of latents that a given module implies or, with none, that suits the shape."""
    context = schema.y_width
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


def check(parts: dict[str, nn.Module], latent: int, schema: Schema) -> None:
    """Pass a few rows through the parts, and raise an error for one that disagrees with the rest."""
    prior, encoder, decoder = (parts[kind] for kind in KINDS)
    model, rows, context = nn.ModuleDict(parts), 7, schema.y_width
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

    with running(model), seeded(0, z.device), poutine.block():  # a part may have sites
        with _blaming("decoder", setting):
            likelihood = expect("decoder", call(decoder, z, y, z.dtype), (rows,), schema.shape)
        x = z.new_ones(rows, *schema.shape)
        if schema.missing:
            observed(likelihood, x)
        with _blaming("encoder", setting):
            expect("encoder", call(encoder, x, y, z.dtype), (rows,), (latent,))
        with _blaming("prior", setting):
            expect("prior", prior(), (), (latent,)).log_prob(z)
