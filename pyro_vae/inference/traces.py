"""One run of `guide` and `model`, and each site's log-density in it for each draw and row."""

import operator
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import reduce
from typing import Any, NamedTuple

import pyro
from pyro import poutine
from pyro.distributions import MaskedDistribution, Normal
from pyro.distributions.util import scale_and_mask
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution

from ..distributions import cells_of, support
from ..distributions.adapter import Adapter

type Site = Any  #: Pyro's message about one `pyro.sample` statement


class Plates(NamedTuple):
    """Where the rows are in a model's tensors."""

    of_rows: frozenset[str]  #: the names of the plates that run over the rows
    depth: int  #: how many batch axes the sites use. Draws go on the left of them

    def row_axis(self, site: Site, rows: int) -> int:
        """The site's batch axis for the rows, counted from the right."""
        for plate in site["cond_indep_stack"]:
            if plate.name in self.of_rows and plate.size == rows:
                return plate.dim
        raise ValueError(
            f"the site {site['name']!r} is outside the plate of the rows, so it has no share in one row's likelihood. "
            "Move it into pyro.plate('batch', n), make it a pyro.param, or train the model by stock SVI"
        )

    def flat_rows(self, site: Site, values: Tensor, rows: int) -> Tensor:
        """Values with the site's shape, in a run with one draw, as a flat vector for each row."""
        return values.movedim(self.row_axis(site, rows) - len(site["fn"].event_shape), 0).reshape(rows, -1)


def sample_sites(trace: poutine.Trace) -> dict[str, Site]:
    """The sites that have a density: latents, data and factors."""
    nodes: dict[str, Site] = trace.nodes
    return {
        name: site
        for name, site in nodes.items()
        if site["type"] == "sample" and not site_is_subsample(site) and not site["infer"].get("_deterministic")
    }


def trace(function: Callable, arguments: tuple, draws: int = 1, depth: int = 1) -> poutine.Trace:
    """Run `model` or `guide`, with an axis of draws if there are several."""
    return poutine.trace(with_draws(function, draws, depth)).get_trace(*arguments)


def with_draws(function: Callable, draws: int, depth: int) -> Callable:
    def run(*arguments: Any) -> Any:
        with pyro.plate("_draws", draws, dim=-1 - depth) if draws > 1 else nullcontext():
            return function(*arguments)

    return run


def total(terms: Iterable[Tensor]) -> Tensor:
    """`sum`, without the operation that adds the first term to zero."""
    return reduce(operator.add, terms)


class Run:
    """The sites of a guide, and of the model run on the guide's draws. It reads no scalar from the device.

    A density has the shape `(draws, rows)` or, if it is `split`, one more axis for the site's independent numbers.
    Masks always apply, and `poutine.scale` only to `weighted` densities.

    Args:
        repeated: The batch holds each row once for each draw, and the sites have no axis of draws.
        stand_in: Score a prior that has a loss of its own as the standard normal.
    """

    def __init__(
        self,
        guide: dict[str, Site],
        model: dict[str, Site],
        plates: Plates,
        draws: int,
        rows: int,
        *,
        repeated: bool = False,
        stand_in: bool = False,
    ):
        self.guide, self.model, self.plates = guide, model, plates
        self.draws, self.rows, self.repeated, self.stand_in = draws, rows, repeated, stand_in

    def by_row(self, site: Site, tensor: Tensor, *, event: bool = False) -> Tensor:
        """A tensor with the site's batch axes, and with `event` its event axes, as `(draws, rows, the rest)`."""
        axis = self.plates.row_axis(site, self.rows * self.draws if self.repeated else self.rows)
        axis -= len(site["fn"].event_shape) if event else 0
        place = 0 if self.repeated or self.draws == 1 else 1
        tensor = tensor if tensor.ndim + axis == place else tensor.movedim(axis, place)
        return tensor.reshape(self.draws, self.rows, -1)

    def density(self, site: Site, *, weighted: bool = False, detached: bool = False, split: bool = False) -> Tensor:
        """The site's log-density. If `detached`, no gradient flows through the value that is scored."""
        # A straight-through draw has a gradient, but a discrete density has no slope for it to follow.
        detached = site["value"].requires_grad and (detached or support(site["fn"]).is_discrete)
        known = site.setdefault("densities", {})
        if (detached, split) not in known:
            distribution = scored_as(site, self.stand_in)
            distribution = cells_of(distribution) if split else distribution
            known[detached, split] = distribution.log_prob(site["value"].detach() if detached else site["value"])
        log_prob = scale_and_mask(known[detached, split], site["scale"] if weighted else 1.0, site["mask"])
        cells = self.by_row(site, log_prob, event=split)
        return cells if split else cells.squeeze(2) if cells.shape[2] == 1 else cells.sum(2)

    def likelihood(self, *, weighted: bool = False) -> Tensor:
        """log p(x|z), with every other observed site and factor of the model."""
        return total(self.density(site, weighted=weighted) for site in self.model.values() if site["is_observed"])

    def kl(self, name: str, *, weighted: bool = False, split: bool = False) -> Tensor:
        """log q − log p at a site of the guide. A latent that it leaves out is drawn from p, and adds nothing."""
        log_q = self.density(self.guide[name], weighted=weighted, split=split)
        if self.guide[name]["is_observed"]:
            return log_q
        return log_q - self.density(self.model[name], weighted=weighted, split=split)

    def total_kl(self) -> Tensor:
        return total(map(self.kl, self.guide))

    def splits(self, name: str) -> bool:
        """Whether the KL at this site of the guide is a sum over single latents."""
        return not self.guide[name]["is_observed"] and all(
            site["mask"] is None
            and not isinstance(site["scale"], Tensor)
            and not cells_of(scored_as(site, self.stand_in)).event_shape
            and not isinstance(cells_of(site["fn"]), MaskedDistribution)
            for site in (self.guide[name], self.model[name])
        )

    def own_losses(self) -> list[Tensor]:
        """The loss of each prior that has one, at draws through which no gradient flows."""
        sites = [site for site in self.model.values() if own_loss(site)]
        return [self.by_row(site, own_loss(site)(site["value"].detach())).sum(2) for site in sites]

    def drawn(self) -> dict[str, Site]:
        """The site that drew each latent."""
        return {name: self.guide.get(name, site) for name, site in self.model.items() if not site["is_observed"]}


def own_loss(site: Site) -> Any:
    """The function that trains the site's distribution in place of its log-density, or None."""
    return site["fn"].loss if isinstance(site["fn"], Adapter) else None


def scored_as(site: Site, stand_in: bool) -> Distribution:
    if stand_in and own_loss(site):
        zero = site["value"].new_zeros(())
        return Normal(zero, zero + 1).expand(site["fn"].shape()).to_event(len(site["fn"].event_shape))
    return site["fn"]
