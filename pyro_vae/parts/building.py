"""From what a user passes to three parts that fit each other."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pyro import poutine
from torch import Size, nn
from torch.distributions import Distribution

from ..data import Schema
from ..distributions import flattened, observed
from ..distributions.grids import with_outline
from ..limits import MAX_GRID, MAX_LATENT, allowance, integer, sizes
from ..registry import DECODERS, ENCODERS, NETS, PRIORS, Recipe, Spec
from ..runtime import callers_device, first_tensor, on_its_device, running, seeded, signature
from .config import Config
from .contract import BESIDE_PRIOR, KINDS, Borrowed, call, call_prior, loss_of, own_loss
from .past import note_built, past_of
from .steps import advance, for_decoder, refuse_foresight, takes_past


def refuse_channels_last(shape: Any) -> None:
    if len(shape := sizes("shape", shape)) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) >= 8:
        raise ValueError(
            f"shape={shape} looks channels-last: use shape={(shape[2], *shape[:2])} with the data's axes in that "
            "order, or flatten rows that are not images"
        )


def build(specs: dict[str, Any], schema: Schema) -> tuple[dict[str, nn.Module], Config]:
    """The three parts, and their description with every default resolved."""
    shape = schema.shape
    if isinstance(specs["net"], nn.Module):
        raise TypeError("net must be a name or a factory, not a module: encoder and decoder each build their own")
    latent, stepwise = _steps(specs["latent"], specs["prior"], schema)
    outline, grid = _grid(latent)
    has_planes = len(shape) in (2, 3) and (grid or math.prod(shape) > 2048)
    net = specs["net"] or ("steps" if schema.ragged else "conv" if has_planes else "resmlp")
    extras = _extras(schema, grid) | ({"stepwise": True} if stepwise else {})
    extras |= {"outline": outline} if outline else {}
    decoding = Recipe(DECODERS, specs["decoder"], shape, extras)
    conditioned = _conditioned(specs["conditioned"], Recipe(PRIORS, specs["prior"], shape, extras), decoding, schema)
    contexts = _contexts(conditioned, schema)
    proportions = {"proportions": True} if getattr(decoding.source, "proportions", False) else {}
    recipes = {
        "encoder": Recipe(ENCODERS, specs["encoder"], shape, extras | proportions),
        "decoder": decoding,
        "net": Recipe(NETS, net, shape, {"grid": grid} if grid else {}),
    }
    given = {kind: specs[kind] for kind in KINDS if isinstance(specs[kind], nn.Module)}
    if latent is None and stepwise:
        raise ValueError("pass latent, the size of z at each step")
    latent = _latent(given, shape, contexts) if latent is None else latent
    if outline and "encoder" not in given and not recipes["encoder"].takes("outline"):
        raise ValueError(
            "with an outline among the latents, the encoder must be 'outlined', or take outline as it does"
        )
    latent = math.prod(grid) + outline if grid else integer("latent", latent, 1, MAX_LATENT)
    offers = {"net": recipes["net"], "missing": schema.missing}
    with allowance():
        encoder = recipes["encoder"](shape, latent, context=contexts["encoder"], **offers)
        decoder = recipes["decoder"](latent, shape, context=contexts["decoder"], **offers)
        prior, described = build_prior(specs["prior"], latent, grid, schema, conditioned, encoder, stepwise)

    parts = {"prior": prior, "encoder": encoder, "decoder": decoder}
    with callers_device.get():  # the new parts join the given ones' device and dtype, or else take the defaults
        anchor = first_tensor(nn.ModuleList(given.values()))
    for kind, part in parts.items():
        past_of(part)  # from now on its state dict tells it
        if kind not in given:
            note_built(part.to(anchor))
    descriptions: dict[str, Any] = {kind: recipe.describe() for kind, recipe in recipes.items()}
    config = Config(
        latent, described, **descriptions, conditioned=conditioned, grid=grid, outline=outline, stepwise=stepwise
    )
    check(parts, config, schema)
    return parts, config


def _extras(schema: Schema, grid: tuple[int, ...]) -> dict[str, Any]:
    return schema.domain.offers() | ({"grid": grid} if grid else {})


def _steps(latent: Any, prior: Spec, schema: Schema) -> tuple[Any, bool]:
    """`latent` without an axis of steps, and whether each step has a z, as `(None, size)` or a prior over time asks."""
    if has_axis := isinstance(latent, (tuple, list)) and len(latent) == 2 and latent[0] is None:
        latent = latent[1]
    stepwise = has_axis or takes_past(PRIORS.source(prior))
    if stepwise and not schema.ragged:
        raise ValueError("a latent for each step needs rows with steps: use VAE.from_data(data, domain='series')")
    return latent, stepwise


def _grid(latent: Any) -> tuple[int, tuple[int, ...]]:
    """The size of the outline and the shape of the grid, where `latent` has them."""
    if not isinstance(latent, (tuple, list)):
        return 0, ()
    if len(latent) == 2 and isinstance(latent[1], (tuple, list)):
        return integer("the outline's latents", latent[0], 2, 256), _grid(latent[1])[1]
    if len(grid := sizes("latent", latent)) != 3:
        raise ValueError(f"latent must be an integer, or (channels, height, width) for a grid, not {latent!r}")
    integer("the number of latents on a grid", math.prod(grid), 1, MAX_GRID)
    return 0, grid


def _conditioned(names: Any, prior: Recipe, decoder: Recipe, schema: Schema) -> tuple[str, ...]:
    if names is None and schema.classes and schema.context:
        return KINDS
    if names is None:  # a learned prior that does not see y finds a cluster for each label, and y is then ignored
        declared = getattr(prior.source, "conditions_prior", True) and getattr(decoder.source, "conditions_prior", True)
        return KINDS if schema.y_width and declared and prior.takes("context") else BESIDE_PRIOR
    names = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not names or not all(name in KINDS for name in names):
        raise ValueError(f"conditioned must name one or more of {', '.join(KINDS)}, not {names!r}")
    if not schema.y_width and set(names) != set(BESIDE_PRIOR):
        raise ValueError("conditioned says which parts see y, but the model has none: pass classes or context too")
    return tuple(kind for kind in KINDS if kind in names)


def _contexts(conditioned: tuple[str, ...], schema: Schema) -> dict[str, int]:
    """The width of the `y` that each part sees."""
    return {kind: len(range(schema.y_width)[schema.seen_by(kind)]) if kind in conditioned else 0 for kind in KINDS}


def build_prior(
    spec: Spec,
    latent: int,
    grid: tuple[int, ...],
    schema: Schema,
    conditioned: tuple[str, ...],
    encoder: nn.Module,
    stepwise: bool,
) -> tuple[nn.Module, dict[str, Any]]:
    """A prior for this encoder, and its description."""
    contexts, outline = _contexts(conditioned, schema), latent - math.prod(grid) if grid else 0
    occasional = {name: size for name, size in (("context", contexts["prior"]), ("outline", outline)) if size}
    recipe = Recipe(PRIORS, spec, schema.shape, _extras(schema, grid) | occasional)
    if "grid" in recipe.wants and "outline" not in recipe.wants:  # it knows only the grid
        latent -= outline
    if contexts["prior"] and not isinstance(spec, nn.Module) and "context" not in recipe.wants:
        raise ValueError(
            f"the prior {recipe.label!r} cannot be conditioned, since it takes no context: choose another, "
            "such as 'mixture' or 'maf', or build the VAE with conditioned=('encoder', 'decoder')"
        )
    if schema.classes and schema.context and "encoder" in recipe.wants and not takes_past(recipe.source):
        raise ValueError(f"the prior {recipe.label!r} runs the encoder, so it takes classes or a context, but not both")
    borrowed = Borrowed(encoder, contexts["encoder"], grid, stepwise)
    prior = recipe(latent, shape=schema.shape, encoder=borrowed)
    if takes_past(prior) and not stepwise:
        raise ValueError(
            f"the prior {recipe.label!r} is for a latent at each step, but this model has one for each row: build a "
            "model of series with latent=(None, size)"
        )
    return prior, recipe.describe()


def _latent(given: dict[str, nn.Module], shape: tuple[int, ...], contexts: dict[str, int]) -> int:
    """The number of latents that a given module implies or, with none, that suits the shape."""
    for kind, part in given.items():
        x = first_tensor(part).new_zeros(2, *shape)
        y = x.new_zeros(2, contexts[kind]) if contexts[kind] else None
        with _blaming(kind), running(part), on_its_device(part), poutine.block():
            if kind != "decoder":
                found = call_prior(part, y, x.dtype) if kind == "prior" else call(part, x, y, x.dtype)
                return math.prod(found.event_shape)
        if isinstance(getattr(part, "latent", None), int):
            return part.latent  # type: ignore[return-value]
        first = next((layer for layer in part.modules() if isinstance(layer, nn.Linear)), None)
        if first is None:
            raise ValueError("pass latent: it cannot be read from this decoder")
        return first.in_features - contexts[kind]  # a guess, which `check` puts to the test
    return min(math.prod(shape), 32)


@contextmanager
def _blaming(kind: str, expected: str = "") -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"the {kind} does not fit the model{expected}: {error}") from error


def check(parts: dict[str, nn.Module], config: Config, schema: Schema) -> None:
    """Pass a few rows through the parts, and raise an error for one that disagrees with the rest."""
    prior, encoder, decoder = (parts[kind] for kind in KINDS)
    model, rows, latent, context = nn.ModuleDict(parts), 7, config.latent, schema.y_width
    steps = schema.shape[:1] if config.stepwise else ()
    z = first_tensor(model).new_zeros(rows, *steps, latent)
    ys = {
        kind: z.new_zeros(rows, width) if width else None
        for kind, width in _contexts(config.conditioned, schema).items()
    }
    setting = f" (shape={schema.shape}, latent={latent}" + (
        f", a context of {context} for {config.conditioned})" if context else ")"
    )

    def expect(kind: str, found: Any, batch: tuple[int, ...], event: tuple[int, ...]) -> Distribution:
        if not isinstance(found, Distribution):
            raise ValueError(f"the {kind} must return a distribution, not a {type(found).__name__}")
        found = found if kind == "decoder" else flattened(found, config.grid)
        found = with_outline(found, config.outline, latent) if kind == "prior" else found
        if (found.batch_shape, found.event_shape) != (Size(batch), Size(event)):
            raise ValueError(
                f"the {kind} gives batch shape {tuple(found.batch_shape)} and event shape "
                f"{tuple(found.event_shape)}, but the model{setting} needs {batch} and {event}: make the sizes "
                "agree, and wrap a distribution over single numbers in Independent"
            )
        return found

    # A part may have sites.
    with running(model), seeded(0, z.device), on_its_device(model), poutine.block():
        with _blaming("decoder", setting):
            given = for_decoder(decoder, z, ys["decoder"], config.stepwise, schema.shape[0])
            likelihood = expect("decoder", call(decoder, *given, z.dtype), (rows,), schema.shape)
        x = z.new_ones(rows, *schema.shape)
        if schema.missing:
            observed(likelihood, x)
        for kind, count in {"encoder": 1 if ys["encoder"] is None else 2, "decoder": 2}.items():
            with _blaming(kind, ", which trains a part by its method loss"):
                if loss := loss_of(parts[kind]):
                    signature(loss).bind(*[None] * count)
        with _blaming("encoder", setting):
            expect("encoder", call(encoder, x, ys["encoder"], z.dtype), (rows, *steps), (latent,))
        with _blaming("prior", setting):
            y = ys["prior"]
            if takes_past(prior):
                refuse_foresight(prior, y, z[0, 0])
                expect("prior", advance(prior, z, None, y)[0], (rows, *steps), (latent,))
                return
            z = z[:, 0] if steps else z
            distribution = expect("prior", call_prior(prior, y, z.dtype), () if y is None else (rows,), (latent,))
            (own_loss(prior, y, z.dtype, getattr(distribution, "cells", None)) or distribution.log_prob)(z)
