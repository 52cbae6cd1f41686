"""What a trial run on made-up rows tells about a model: its sites, its plates and its size."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from pyro import poutine
from pyro.distributions import Delta
from torch import Tensor
from torch.distributions import constraints
from torch.overrides import TorchFunctionMode

from ..data import Batch
from ..distributions import SelfCompleting, support, unwrap
from ..model import Model
from ..parts.sites import is_data
from ..runtime import first_tensor, running, seeded
from .latents import Latent
from .traces import Plates, Run, Site, own_loss, sample_sites, scored_as, trace, with_draws

ROWS = 13  #: few other axes have this length
CELL = 0.75  #: a value that rounding, a threshold or a cast to integers would change


@dataclass(frozen=True)
class Structure:
    """A model's sites.

    Attributes:
        plates: Where the rows are.
        latents: The guide's latent sites, in their order in an embedding.
        undrawn: The latent sites that the guide leaves to the model.
        sites: The names of the guide's sites, and of the model's.
        data_site: The site that observes a whole row, if one does.
        support: The values of a cell, if they can be checked before the model runs.
        coupled: Whether that site's cells depend on each other, so that it fills in missing ones itself.
        width: The most numbers that any intermediate result holds for one row.
        broadcasts: Whether an axis of draws gives the right densities. If not, the rows are repeated.
        discrete: Whether a latent is drawn without an exact gradient.
        own_loss: Whether a prior is trained by a loss of its own.
        has_density: Whether every such prior has a density too.
        splits: Whether the KL term is a sum over single latents.
        uses_prior: Whether `model` calls the part `prior`.
        fault: Why the model has no ELBO for each row, if it has none.
    """

    plates: Plates
    latents: dict[str, Latent]
    undrawn: dict[str, Latent]
    sites: tuple[tuple[str, ...], tuple[str, ...]]
    data_site: str | None
    support: constraints.Constraint | None
    coupled: bool
    width: int
    broadcasts: bool
    discrete: bool
    own_loss: bool
    has_density: bool
    splits: bool
    uses_prior: bool
    fault: str | None

    @property
    def size(self) -> int:
        """The length of an embedding."""
        return sum(latent.width for latent in self.latents.values())

    def split(self, z: Tensor) -> dict[str, Tensor]:
        """Each site's columns of embeddings."""
        return dict(zip(self.latents, z.split([latent.width for latent in self.latents.values()], 1), strict=True))


_known: WeakKeyDictionary[Model, tuple[list[Any], Structure]] = WeakKeyDictionary()


def structure_of(model: Model) -> Structure:
    """The model's structure, which is found again only if its modules or attributes have changed."""
    with running(model):
        if model not in _known or _known[model][0] != model.snapshot():
            with seeded(0, first_tensor(model).device), model.site_parameters.trial():
                structure = _probe(model)
            _known[model] = model.snapshot(), structure
        return _known[model][1]


def arguments(model: Model, batch: Batch) -> tuple[Tensor, ...]:
    """What `model` and `guide` are called with: `x`, in the model's dtype unless it needs more, and any `y`."""
    x, y = batch
    if not (model.float64 or any(getattr(module, "needs_float64", False) for module in model.modules())):
        x = x.to(first_tensor(model).dtype)
        y = y.to(x.dtype) if y is not None and model.context else y
    return (x,) if y is None else (x, y.long() if model.classes and y.ndim == 1 else y)


class _Widest(TorchFunctionMode):
    """Finds the most numbers that any intermediate result holds for one row."""

    width = 1

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.ndim and len(result) == ROWS:
            self.width = max(self.width, result.numel() // ROWS)
        return result


def _probe(model: Model) -> Structure:
    x = first_tensor(model).new_full((ROWS, *model.shape), CELL)
    y = model.schema.typical_y(ROWS)
    given = arguments(model, Batch(x, None if y is None else y.to(x)))
    calls: list[None] = []
    with _Widest() as widest, model.prior.register_forward_pre_hook(lambda *_: calls.append(None)):
        guide_trace = trace(model.guide, given)
        guide, sites = sample_sites(guide_trace), sample_sites(trace(poutine.replay(model.model, guide_trace), given))
        every = [*guide.values(), *sites.values()]
        depth = max((scored_as(site, True).log_prob(site["value"]).ndim for site in every), default=1)
        with_loss = [site for site in sites.values() if own_loss(site)]
        has_density = all(map(_has_density, with_loss))
    over_rows = [[p.name for p in site["cond_indep_stack"] if p.vectorized and p.size == ROWS] for site in every]
    plates = Plates(frozenset("batch" if "batch" in names else names[0] for names in over_rows if names), depth)
    run = Run(guide, sites, plates, 1, ROWS)

    whole_rows = [site for site in sites.values() if is_data(site) and site["value"].numel() == x.numel()]
    unchanged = [site for site in whole_rows if x.is_meta or (site["value"] == CELL).all()]
    data = next(iter([site for site in whole_rows if site["name"] == "x"] or unchanged), None)
    fault = _fault(run)
    return Structure(
        plates=plates,
        latents={name: Latent.of(site, ROWS) for name, site in guide.items() if not site["is_observed"]},
        undrawn={name: Latent.of(site, ROWS) for name, site in run.drawn().items() if name not in guide},
        sites=(tuple(guide), tuple(sites)),
        data_site=data and data["name"],
        support=_cell_support(data) if any(site is data for site in unchanged) else None,
        coupled=data is not None and isinstance(data["fn"], SelfCompleting),
        width=max(widest.width, math.prod(model.shape)),
        broadcasts=not fault and (x.is_meta or _broadcasts(model, given, plates)),
        discrete=any(not site["fn"].has_rsample or support(site["fn"]).is_discrete for site in run.drawn().values()),
        own_loss=bool(with_loss),
        has_density=has_density,
        splits=not fault and all(map(run.splits, guide)),
        uses_prior=bool(calls),
        fault=fault,
    )


def _has_density(site: Site) -> bool:
    try:
        site["fn"].log_prob(site["value"])
    except NotImplementedError:
        return False
    return True


def _cell_support(site: Site) -> constraints.Constraint | None:
    values = support(site["fn"])
    depends_on_z = any(isinstance(limit, Tensor) for limit in vars(values).values())
    return None if values.event_dim or depends_on_z else values


def _fault(run: Run) -> str | None:
    try:
        for site in (*run.guide.values(), *run.model.values()):
            run.plates.row_axis(site, ROWS)
    except ValueError as error:
        return str(error)
    if not run.guide or not any(map(is_data, run.model.values())):
        return "the model must observe x, with obs=x, and the guide must draw a latent"
    for name, site in run.guide.items():
        if site["is_observed"]:
            continue
        if name not in run.model or run.model[name]["is_observed"]:
            return f"the guide draws {name!r}, which is no latent site of the model: give both the same names"
        q, p = site["fn"], run.model[name]["fn"]
        if q.shape() != p.shape():
            return f"the site {name!r} has shape {tuple(q.shape())} in the guide, but {tuple(p.shape())} in the model"
        # A probability, a density on a simplex and a density in space cannot be divided by one another.
        kinds = [(values.is_discrete, not values.is_discrete and values.event_dim) for values in map(support, (q, p))]
        if isinstance(unwrap(q), Delta) or (kinds[0] != kinds[1] and support(q) is not constraints.real):
            return (
                f"at the site {name!r} the posterior is a {type(unwrap(q)).__name__} with the support {support(q)}, "
                f"but the prior's support is {support(p)}, so there is no KL between them: make the supports agree"
            )
    return None


def _broadcasts(model: Model, given: tuple[Tensor, ...], plates: Plates) -> bool:
    """Whether the first of several draws has the densities that it has on its own."""
    try:
        many = trace(model.guide, given, 2, plates.depth)
        sites = sample_sites(trace(poutine.replay(with_draws(model.model, 2, plates.depth), many), given))
        together = Run(sample_sites(many), sites, plates, 2, ROWS, stand_in=True)
        first = {name: site["value"][0] for name, site in together.drawn().items()}
        guide, sites = (sample_sites(trace(poutine.condition(f, first), given)) for f in (model.guide, model.model))
        alone = Run(guide, sites, plates, 1, ROWS, stand_in=True)
        return all(
            torch.allclose(together.density(site)[:1], alone.density(own[name]), 1e-3, 1e-3, equal_nan=True)
            for theirs, own in ((together.guide, alone.guide), (together.model, alone.model))
            for name, site in theirs.items()
        )
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False
