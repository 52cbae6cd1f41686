"""One run of `guide` and `model`, and each site's log-density in it for each draw and row."""

import operator
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import pyro
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..distributions import support

Site: TypeAlias = Any  #: Pyro's message about one `pyro.sample` statement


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

    Every density has the shape `(draws, rows)`. Masks always apply, and `poutine.scale` only to `weighted` ones.

    Args:
        repeated: The batch holds each row once for each draw, and the sites have no axis of draws.
    """

    def __init__(
        self, guide: dict[str, Site], model: dict[str, Site], plates: Plates, draws: int, rows: int, repeated: bool
    ):
        self.guide, self.model, self.plates = guide, model, plates
        self.draws, self.rows, self.repeated = draws, rows, repeated

    def by_row(self, site: Site, tensor: Tensor, event_axes: int = 0) -> Tensor:
        """A tensor with the site's batch axes, in the shape `(draws, rows, the rest)`."""
        axis = self.plates.row_axis(site, self.rows * self.draws if self.repeated else self.rows) - event_axes
        place = 0 if self.repeated or self.draws == 1 else 1
        return (tensor if tensor.ndim + axis == place else tensor.movedim(axis, place)).reshape(
            self.draws, self.rows, -1
        )

    def density(self, site: Site, *, weighted: bool = False, detached: bool = False) -> Tensor:
        """The site's log-density. If `detached`, no gradient flows through the value that is scored."""
        # A straight-through draw has a gradient, but a discrete density has no slope for it to follow.
        detached = site["value"].requires_grad and (detached or support(site["fn"]).is_discrete)
        key = "detached_log_prob" if detached else "unscaled_log_prob"
        if key not in site:
            site[key] = site["fn"].log_prob(site["value"].detach() if detached else site["value"])
        cells = self.by_row(site, scale_and_mask(site[key], site["scale"] if weighted else 1.0, site["mask"]))
        return cells.squeeze(2) if cells.shape[2] == 1 else cells.sum(2)

    def likelihood(self, *, weighted: bool = False) -> Tensor:
        """log p(x|z), with every other observed site and factor of the model."""
        return total(self.density(site, weighted=weighted) for site in self.model.values() if site["is_observed"])

    def kl(self, *, weighted: bool = False) -> dict[str, Tensor]:
        """log q − log p at each of the guide's sites. A latent that it leaves out is drawn from p, and adds nothing."""
        terms = {name: self.density(site, weighted=weighted) for name, site in self.guide.items()}
        for name, site in self.guide.items():
            if not site["is_observed"]:
                terms[name] = terms[name] - self.density(self.model[name], weighted=weighted)
        return terms

    def drawn(self) -> dict[str, Site]:
        """The site that drew each latent."""
        return {name: self.guide.get(name, site) for name, site in self.model.items() if not site["is_observed"]}
