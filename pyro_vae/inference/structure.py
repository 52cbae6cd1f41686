"""What a trial run on made-up rows tells about a model: its sites, its plates and its size."""

import math
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from pyro import poutine
from pyro.distributions import Delta
from torch import Tensor
from torch.distributions import constraints

from ..data import Batch
from ..distributions import SelfCompleting, point_estimate, support, unwrap
from ..model import Model
from ..parts.contract import estimates_density
from ..parts.sites import is_data
from ..runtime import first_tensor, on_its_device, running, seeded
from .footprint import Footprint
from .latents import Latent
from .traces import Plates, Run, Site, own_loss, sample_sites, scored_as, trace, with_draws

#: The model is tried on two numbers of rows. A plate runs over the rows if its size follows both.
ROWS, OTHER_ROWS = 5, 3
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
        row_bytes: The memory that a run takes for one row, or one draw.
        broadcasts: Whether an axis of draws gives the right densities. If not, the rows are repeated.
        discrete: Whether a latent is drawn without an exact gradient.
        enumerated: The sites that ask Pyro to sum over their values.
        own_loss: Whether a prior is trained by a loss of its own.
        has_density: Whether every such prior has an exact density too.
        estimated: Whether the prior has only a random estimate of one, which serves for a bound and for nothing else.
        splits: Whether the KL term is a sum over single latents.
        used: The parts that `model` and `guide` call.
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
    row_bytes: int
    broadcasts: bool
    discrete: bool
    enumerated: tuple[str, ...]
    own_loss: bool
    has_density: bool
    estimated: bool
    splits: bool
    used: frozenset[str]
    fault: str | None

    @property
    def has_bound(self) -> bool:
        """Whether the ELBO can be told."""
        return self.has_density or self.estimated

    @property
    def size(self) -> int:
        """The length of an embedding."""
        return sum(latent.width for latent in self.latents.values())

    def split(self, z: Tensor) -> dict[str, Tensor]:
        """Each site's columns of embeddings. A single site has them all, however long its rows are."""
        if len(self.latents) == 1:
            return dict.fromkeys(self.latents, z)
        return dict(zip(self.latents, z.split([latent.width for latent in self.latents.values()], 1), strict=True))


_known: WeakKeyDictionary[Model, tuple[list[Any], Structure]] = WeakKeyDictionary()


def structure_of(model: Model) -> Structure:
    """The model's structure, which is found again only if its modules or attributes have changed."""
    with running(model):
        if model not in _known or _known[model][0] != model.snapshot():
            with seeded(0, first_tensor(model).device), model.site_parameters.trial(), on_its_device(model):
                structure = _probe(model)
            _known[model] = model.snapshot(), structure
        return _known[model][1]


def arguments(model: Model, batch: Batch) -> tuple[Tensor, ...]:
    """What `model` and `guide` are called with: `x`, in the model's dtype unless it needs more, and any `y`."""
    x, y = batch
    if not (model.float64 or model.needs_float64):
        x = x.to(first_tensor(model).dtype)
        y = y.to(x.dtype) if y is not None and model.context else y
    return (x,) if y is None else (x, y.long() if model.classes and y.ndim == 1 else y)


class _Trial(NamedTuple):
    """One run of the guide and the model, on made-up rows."""

    given: tuple[Tensor, ...]
    guide: dict[str, Site]
    model: dict[str, Site]
    depth: int  #: how many batch axes the densities have
    has_density: bool
    footprint: Footprint

    def plates_of_size(self, size: int) -> list[list[str]]:
        """For each site, the names of its plates that have this size."""
        sites = [*self.guide.values(), *self.model.values()]
        return [[p.name for p in site["cond_indep_stack"] if p.vectorized and p.size == size] for site in sites]


def _try(model: Model, rows: int) -> _Trial:
    x, y = first_tensor(model).new_full((rows, *model.shape), CELL), model.schema.typical_y(rows)
    given = arguments(model, Batch(x, None if y is None else y.to(x)))
    with Footprint(rows) as footprint:
        guide_trace = trace(model.guide, given)
        guide, sites = sample_sites(guide_trace), sample_sites(trace(poutine.replay(model.model, guide_trace), given))
        every = [*guide.values(), *sites.values()]
        depth = max((scored_as(site, True).log_prob(site["value"]).ndim for site in every), default=1)
        has_density = all(not estimates_density(model.prior) and _has_density(s) for s in sites.values() if own_loss(s))
    if not (x.is_cpu or x.is_meta):  # only a GPU's passes are sized by memory
        with Footprint(rows) as estimating, suppress(NotImplementedError):
            for site in filter(is_data, sites.values()):
                point_estimate(site["fn"])
        footprint.peak = max(footprint.peak, estimating.peak)
    return _Trial(given, guide, sites, depth, has_density, footprint)


def _probe(model: Model) -> Structure:
    used: set[str] = set()
    with ExitStack() as hooks:
        for kind, part in model.parts.items():
            hooks.enter_context(part.register_forward_pre_hook(lambda *_, kind=kind: used.add(kind)))
        trial, other = _try(model, ROWS), _try(model, OTHER_ROWS)
    given, guide, sites, depth, _, footprint = trial
    following = {name for names in other.plates_of_size(OTHER_ROWS) for name in names}
    over_rows = [[name for name in names if name in following] for names in trial.plates_of_size(ROWS)]
    plates = Plates(frozenset("batch" if "batch" in names else names[0] for names in over_rows if names), depth)
    run, x = Run(guide, sites, plates, 1, ROWS), given[0]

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
        width=max(min(footprint.width, other.footprint.width), math.prod(model.shape)),
        row_bytes=min(footprint.peak, other.footprint.peak) + 8 * math.prod(model.shape),
        broadcasts=not fault and (x.is_meta or _broadcasts(model, given, plates)),
        discrete=any(not site["fn"].has_rsample or support(site["fn"]).is_discrete for site in run.drawn().values()),
        enumerated=tuple(
            dict.fromkeys(site["name"] for site in run.drawn().values() if site["infer"].get("enumerate"))
        ),
        own_loss=any(map(own_loss, sites.values())),
        has_density=trial.has_density,
        estimated=not trial.has_density and estimates_density(model.prior),
        splits=not fault and all(map(run.splits, guide)),
        used=frozenset(used | ({"prior"} if model.config.stepwise else set())),  # there it may run by another method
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
        if isinstance(unwrap(q), Delta):
            return (
                f"at the site {name!r} the posterior is a Delta, a single point with no density, so there is no KL "
                "term and no ELBO: give it a spread, as with a Normal, or train the model by stock SVI"
            )
        if kinds[0] != kinds[1] and support(q) is not constraints.real:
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
    except RuntimeError, ValueError, IndexError, AssertionError:
        return False
