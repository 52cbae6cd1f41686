"""The one way in which training and the verbs run a model: through its `model` and `guide`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_factor
from torch import Tensor
from torch.distributions import constraints

from .. import files
from ..backends.kernels import fast_products
from ..data import Batch, Rows, Schema, open_rows
from ..data.batch import move
from ..distributions import Incomplete, bounds, from_normal, point_estimate
from ..distributions.tempering import tempered
from ..model import Model
from ..parts.past import trained_by_pyro
from ..parts.sites import left_out
from ..runtime import first_tensor, on_its_device, setting, signature
from . import summaries
from .latents import centre
from .structure import Structure, arguments, structure_of
from .traces import Run, Site, sample_sites, trace, with_draws

CPU_CELLS = 2**21  #: the most numbers in one result of a pass on a CPU, which then stays in the cache
GPU_BYTES = 400 * 2**20  #: the memory for a pass on a GPU. Kernels take some more of their own

_results: WeakKeyDictionary[Model, dict[str, Any]] = WeakKeyDictionary()


class Tracer:
    """Runs `model` on batches that are on its device. Call its methods inside `running(model)`."""

    def __init__(self, model: Model):
        self.model, self.structure = model, structure_of(model)
        self.shortages = 0  # how often the device has run out of memory

    @property
    def capacity(self) -> int:
        """How many rows, or draws, one pass takes: enough to be fast, and a fixed amount of memory."""
        on_cpu, structure = first_tensor(self.model).is_cpu, self.structure
        return max(1, (CPU_CELLS // structure.width if on_cpu else GPU_BYTES // structure.row_bytes) >> self.shortages)

    @property
    def drawing_capacity(self) -> int:
        """The same for drawing rows. A coupled decoder draws a column at a time, so it holds far less at once."""
        return self.capacity * (16 if self.structure.coupled and first_tensor(self.model).is_cpu else 1)

    def in_pieces(self, count: int, most: Callable[[], int], compute: Callable[[slice], Tensor]) -> Iterator[Tensor]:
        """The results, on the CPU, for slices of at most `most()` of `count` rows.

        If the device runs out of memory, the capacity is halved and `compute` is called again.
        """
        start = 0
        while start < count:
            stop = min(count, start + max(1, most()))
            try:
                with on_its_device(self.model), fast_products():
                    piece = compute(slice(start, stop)).cpu()
            except torch.OutOfMemoryError:
                if self.capacity == 1:
                    raise
                self.shortages += 1
            else:
                start = stop
                yield piece

    def on_device(self, batch: Batch, compute: Callable[[Batch], Tensor], draws: int = 1) -> Iterator[Tensor]:
        """`in_pieces` for a batch that may be anywhere, with room for that many draws of each row."""
        device = first_tensor(self.model).device
        return self.in_pieces(
            len(batch.x), lambda: self.capacity // draws, lambda rows: compute(batch.pick(rows).to(device))
        )

    def remembered[T](self, name: str, compute: Callable[[], T]) -> T:
        """The result of `compute`, which is kept under this name until the model changes."""
        named = chain(self.model.named_parameters(), self.model.named_buffers())
        weights = files.checksum({key: tensor.detach() for key, tensor in named if tensor.layout == torch.strided})
        state, known = (self.model.snapshot(), self.model.schema, weights), _results.setdefault(self.model, {})
        if name not in known or known[name][0] != state:
            known[name] = state, compute()
        return known[name][1]

    def prior_given(self, y: Tensor | None) -> Any:
        """The prior's distribution for labels or contexts as a batch has them."""
        return self.model.run_prior(self.model.prepare(None, y)[1])

    def support(self) -> constraints.Constraint:
        """The values that a cell may take, as far as can be told before the model runs."""
        return self.structure.support or constraints.real

    def open(self, data: Any, *, scored: bool = True, schema: Schema | None = None) -> Rows:
        """The data's rows. With `scored=False`, accept fractions for a discrete decoder, but not as counts."""
        values = self.support()
        if values.is_discrete and not scored and not getattr(self.model.decoder, "proportions", False):
            values = constraints.interval(*bounds(values))
        return open_rows(data, replace(schema or self.model.schema, support=values))

    def require_elbo(self) -> None:
        if self.structure.fault:
            raise ValueError(self.structure.fault)

    def refuse_enumeration(self) -> None:
        if names := self.structure.enumerated:
            raise ValueError(
                f"the site {names[0]!r} asks for enumeration, which only Pyro's own ELBO does: train by "
                "fit(objective=pyro.infer.TraceEnum_ELBO()), or take enumerate out of its infer to have it drawn"
            )

    def require_density(self) -> None:
        if not self.structure.has_density:
            lack = "only an estimate of it" if self.structure.estimated else "no log_prob"
            raise ValueError(f"this verb needs the prior's density, but its distribution has {lack}")

    def require_own_training(self, verbs: str) -> None:
        """Raise an error if these verbs rest on what only the decoder's own loss teaches, and that was left out."""
        if getattr(self.model.decoder, "needs_loss", False) and trained_by_pyro(self.model.decoder):
            raise ValueError(
                f"{verbs} would be wrong: the decoder learns that from its own loss, and stock SVI has trained only "
                "its density. Train it by fit, vae.trainer or vae.loss. As it is, it can score, embed and sample"
            )

    def run(
        self,
        batch: Batch,
        draws: int = 1,
        *,
        stand_in: bool = False,
        model: Callable | None = None,
        guide: Callable | None = None,
        hidden: Tensor | None = None,
    ) -> Run:
        """Draw from the guide, and run the model on those draws. By default they are the VAE's own.

        The `hidden` cells are NaN to the guide, and the likelihood leaves them out.
        """
        self.require_elbo()
        given, axis = self._spread(batch, draws)
        plates = self.structure.plates
        shown = given
        if hidden is not None:
            hidden = torch.cat([hidden] * draws) if axis < draws else hidden
            shown = (given[0].masked_fill(hidden, torch.nan), *given[1:])
        drawn = trace(guide or self.model.guide, shown, axis, plates.depth)
        with setting(left_out, hidden):
            replayed = trace(poutine.replay(with_draws(model or self.model.model, axis, plates.depth), drawn), given)
        sites = sample_sites(drawn), sample_sites(replayed)
        for expected, found in zip(self.structure.sites, sites, strict=True):
            # A penalty may well apply only in train mode, which the trial run did not see.
            penalties = {name for name, site in found.items() if site_is_factor(site)} - set(expected)
            if changed := (found.keys() - penalties) ^ set(expected):
                raise ValueError(f"the sites {sorted(changed)} come and go: keep them in every run, under poutine.mask")
        return Run(*sites, plates, draws, len(batch.x), repeated=axis < draws, stand_in=stand_in)

    def runs(self, batch: Batch, draws: int, noise: Tensor | None = None, *, size: int = 1) -> Iterator[Run]:
        """That many draws, in runs that take a fixed amount of memory. A prior without a density has a stand-in.

        With `noise`, of the shape `(draws, the length of an embedding)`, every row makes its draws from that. A caller
        that needs `size` times the usual memory for a draw gets smaller runs.
        """
        most = self.draws_at_once(batch, size)
        for start in range(0, draws, most):
            guide = None
            if noise is not None and self.structure.broadcasts:
                guide = _SharedNoise(self.structure.split(noise[start : start + most]))(self.model.guide)
            yield self.run(batch, min(most, draws - start), stand_in=not self.structure.has_bound, guide=guide)

    def prior_runs(self, batch: Batch, draws: int, size: int = 1) -> Iterator[Run]:
        """As `runs`, with no guide: the model draws its own latents."""
        most, plates = self.draws_at_once(batch, size), self.structure.plates
        for count in (min(most, draws - start) for start in range(0, draws, most)):
            given, axis = self._spread(batch, count)
            sites = sample_sites(trace(self.model.model, given, axis, plates.depth))
            yield Run({}, sites, plates, count, len(batch.x), repeated=axis < count)

    def draws_at_once(self, batch: Batch, size: int = 1) -> int:
        """How many draws of these rows one pass takes. Ragged ones may be longer than the capacity is for."""
        return max(1, self.capacity * self.model.shape[0] // (size * len(batch.x) * batch.x.shape[1]))

    def run_at(self, latents: dict[str, Tensor], batch: Batch) -> Run:
        """The guide and the model, with these values for each row's latents."""
        with _Steering(self.structure, len(batch.x), latents):
            sites = [sample_sites(trace(f, arguments(self.model, batch))) for f in (self.model.guide, self.model.model)]
        return Run(sites[0], sites[1], self.structure.plates, 1, len(batch.x), stand_in=True)

    def embed(self, batch: Batch) -> Tensor:
        """The centre of each of the guide's latents, given the earlier ones at theirs, side by side."""
        with _Steering(self.structure, len(batch.x), at_centres=True) as steering:
            self.model.guide(*arguments(self.model, batch))
        return self._join(steering.sites, 1, len(batch.x))[0]

    def embed_evenly(self, batch: Batch) -> Tensor:
        """`embed`, with latents for each step stretched or squeezed to those of a row of the usual length."""
        z = self.embed(batch)
        return summaries.stretched(z, batch.x, self.model.shape[0]) if self.model.config.stepwise else z

    def embed_briefly(self, batch: Batch) -> Tensor:
        return summaries.shortened(self.model, self.embed(batch), batch.x)

    def posterior_draws(self, batch: Batch, draws: int, noise: Tensor | None = None) -> Tensor:
        """Draws from the guide, of shape `(draws, rows, the length of an embedding)`. `noise` is that of `runs`."""
        given, axis = self._spread(batch, draws)
        guide = self.model.guide
        if noise is not None and axis == draws:
            guide = _SharedNoise(self.structure.split(noise))(guide)
        sites = sample_sites(trace(guide, given, axis, self.structure.plates.depth))
        return self._join(sites, draws, len(batch.x), repeated=axis < draws)

    def prior_sites(self, rows: int, y: Tensor | None, z: Tensor | None = None) -> dict[str, Site]:
        """The model's latent sites, drawn or set to the embeddings `z`. The model runs no further than it must."""
        with _Steering(self.structure, rows, z, until=set(self.structure.latents)) as steering, suppress(_EnoughError):
            self._generate(rows, y)
        return {name: steering.sites[name] for name in self.structure.latents}

    def prior_draws(self, rows: int, y: Tensor | None) -> Tensor:
        """Draws from the prior, laid out as embeddings."""
        sites = self.prior_sites(rows, y)
        return self._join(sites, 1, rows)[0]

    def prior_density(self, z: Tensor, y: Tensor | None) -> Tensor:
        """The prior's log-density at embeddings."""
        run = Run({}, self.prior_sites(len(z), y, z), self.structure.plates, 1, len(z))
        return torch.stack([run.density(site)[0] for site in run.model.values()]).sum(0)

    def decode(
        self,
        z: Tensor | int,
        y: Tensor | None,
        *,
        x: Tensor | None = None,
        sample: bool = False,
        temperature: float = 1,
    ) -> Tensor:
        """The mean of the data, or a draw of it, at the embeddings `z` or at that many draws from the prior.

        A reconstruction passes `x`, since a model may read it, for a row's total say.
        """
        name = self.data_site()
        tempering = None if temperature == 1 else (temperature, first_tensor(self.model))
        rows, fixed = (z, None) if isinstance(z, int) else (len(z), z)
        with _Steering(
            self.structure, rows, fixed, at_centres=fixed is not None, data_mean=not sample, tempering=tempering
        ) as steering:
            if x is None:
                self._generate(rows, y)
            else:
                self.model.model(*arguments(self.model, Batch(x, y)))
        site = steering.sites[name]
        cells = site["value"] if sample else site["mean"]
        return self.structure.plates.flat_rows(site, cells, rows).reshape(rows, -1, *self.model.shape[1:])

    def data_site_at(self, latents: dict[str, Tensor], batch: Batch) -> Site:
        """The site that observes these rows, given the values of some latents. The others are at their centres."""
        name = self.data_site()
        with _Steering(self.structure, len(batch.x), latents, at_centres=True) as steering:
            self.model.model(*arguments(self.model, batch))
        return steering.sites[name]

    def data_site(self) -> str:
        if self.structure.data_site is None:
            raise ValueError("this verb gives rows of data, so the model must observe whole rows, at a site named 'x'")
        return self.structure.data_site

    def _generate(self, rows: int, y: Tensor | None) -> None:
        """Run the model without data. `y` may be on any device, and one may serve for all rows."""
        y = None if y is None else move(y, first_tensor(self.model).device).expand(rows, *y.shape[1:])
        _, *y_if_any = arguments(self.model, Batch(torch.empty(0), y))
        try:
            signature(self.model.model).bind(None, *y_if_any, n=rows)
        except TypeError:
            raise ValueError(
                "to draw rows, define model(self, x=None, y=None, *, n=1), and let it run without x"
            ) from None
        self.model.model(None, *y_if_any, n=rows)

    def _spread(self, batch: Batch, draws: int) -> tuple[tuple[Tensor, ...], int]:
        """The arguments for that many draws, and the length of the axis of draws: 1 if the rows are repeated."""
        if draws == 1 or self.structure.broadcasts:
            return arguments(self.model, batch), draws
        return arguments(self.model, Batch.join([batch] * draws)), 1

    def side_by_side(self, run: Run) -> Tensor:
        """A run's latents, of the shape `(draws, rows, the length of an embedding)`."""
        return self._join(run.guide, run.draws, run.rows, run.repeated)

    def _join(self, sites: dict[str, Site], draws: int, rows: int, repeated: bool = False) -> Tensor:
        """The latents' values side by side."""
        run = Run(sites, {}, self.structure.plates, draws, rows, repeated=repeated)
        dtype = first_tensor(self.model).dtype
        pieces = [
            run.by_row(sites[name], sites[name]["value"], event=True).to(dtype) for name in self.structure.latents
        ]
        return torch.cat(pieces, 2)


def data_mean(site: Site) -> Tensor:
    """The mean at an observed site, or a code's mode, with all batch axes. `mean_like` may read the row."""
    if site["is_observed"] and hasattr(site["fn"], "mean_like"):
        return site["fn"].mean_like(site["value"])
    distribution = site["fn"]
    found, event = point_estimate(distribution), distribution.event_shape
    if isinstance(distribution, Incomplete):  # one that knows holes may also choose its own length
        event = found.shape[-len(event) :]
    return found.expand(*distribution.batch_shape, *event)


class _SharedNoise(Messenger):
    """Makes the draws of a normal, or a flow over one, from the same noise in all rows. It suits the usual guide."""

    def __init__(self, noise: dict[str, Tensor]):
        super().__init__()
        self.noise = noise

    def _pyro_sample(self, site: Site) -> None:
        noise, distribution = self.noise.get(site["name"]), site["fn"]
        if noise is not None and (push := from_normal(distribution)):
            if len(distribution.event_shape) == 2:  # steps, of which a row may have more than the noise is for
                steps, size = distribution.event_shape
                noise = noise.unflatten(1, (-1, size))
                noise = noise[:, torch.arange(steps) % noise.shape[1]]
            site["value"] = push(noise[:, None] if len(noise) > 1 else noise)


class _EnoughError(Exception):
    """Ends a run of the model early."""


class _Steering(Messenger):
    """Chooses the values of the sites, and keeps the sites.

    Args:
        structure: The model's.
        rows: The number of rows.
        z: Embeddings, which give the latents their values, or each site's part of such.
        at_centres: Give any other latent its centre, and not a draw.
        data_mean: Find the data's mean, and do not draw it.
        until: End the run once these sites have been seen.
        tempering: The spread of the noise from which any other latent is drawn, and a tensor of its dtype and device.
    """

    def __init__(
        self,
        structure: Structure,
        rows: int,
        z: Tensor | dict[str, Tensor] | None = None,
        *,
        at_centres: bool = False,
        data_mean: bool = False,
        until: set[str] | None = None,
        tempering: tuple[float, Tensor] | None = None,
    ):
        super().__init__()
        self.structure, self.rows, self.tempering = structure, rows, tempering
        self.at_centres, self.data_mean, self.until = at_centres, data_mean, until
        self.fixed = structure.split(z) if isinstance(z, Tensor) else z or {}
        self.sites: dict[str, Site] = {}

    def _pyro_sample(self, site: Site) -> None:
        name, distribution, structure = site["name"], site["fn"], self.structure
        if name == structure.data_site:
            if self.data_mean:
                site["mean"] = data_mean(site)
                site["value"] = site["value"] if site["is_observed"] else site["mean"]
        elif name in self.fixed:
            shape = list(distribution.shape())
            axis = len(distribution.batch_shape) + structure.plates.row_axis(site, self.rows)
            numbers = self.fixed[name].reshape(shape.pop(axis), *shape).movedim(0, axis)
            site["value"] = (structure.latents | structure.undrawn)[name].project(distribution, numbers)
        elif self.at_centres and (latent := structure.latents.get(name) or structure.undrawn.get(name)):
            site["value"] = centre(distribution, latent)
        elif self.tempering and name in structure.latents | structure.undrawn:
            site["value"] = tempered(distribution, *self.tempering)

    def _pyro_post_sample(self, site: Site) -> None:
        self.sites[site["name"]] = site
        if self.until is not None and self.until <= self.sites.keys():
            raise _EnoughError
