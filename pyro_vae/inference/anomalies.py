"""How odd rows are, beside those that the model itself draws."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from ..data import Batch
from ..data.ragged import before_the_end
from ..distributions import cells_of, unwrap
from ..distributions.steps import one_step_late
from ..model import Model
from ..parts.network import ContextPart
from ..runtime import first_tensor, running, seeded
from .tracer import Tracer
from .traces import Run, Site

#: So many of the model's own rows tell what is usual. Long ones are slow to draw, and their cells' errors average out.
FEWEST, MOST, CELLS = 128, 2048, 2**20


class Anomalies:
    """Scores rows at their embeddings, so that no draw is involved. Make and use it inside `running(model)`.

    A likelihood cannot be compared between rows that lack different cells, or between units. So each cell's
    surprise, its negative log-density, counts only by how much it exceeds that of its column in the model's own rows.
    """

    def __init__(self, tracer: Tracer):
        model = tracer.model

        def calibrate() -> tuple[Tensor, Tensor, bool]:
            # Each device has a generator of its own kind, so every draw is made on the CPU.
            self.tracer = Tracer(_on_cpu(model))
            with running(self.tracer.model):
                return self._calibrate()

        usual, variance, embeds_by_draws = tracer.remembered("anomaly", calibrate)  # it takes longer than many rows
        self.tracer = Tracer(_on_cpu(model)) if embeds_by_draws else tracer
        self.usual, self.variance = (tensor.to(first_tensor(self.tracer.model).device) for tensor in (usual, variance))

    def _calibrate(self) -> tuple[Tensor, Tensor, bool]:
        """How each term's usual value follows from what a row lacks, its variance, and whether embedding is random."""
        tracer, model = self.tracer, self.tracer.model
        count = min(MOST, max(FEWEST, CELLS // math.prod(model.shape)))
        size = min(tracer.capacity, count)
        rounds, y = min(16, math.ceil(count / size)), model.schema.typical_y(size, central_context(model))
        with seeded(0):
            together = min(rounds, tracer.drawing_capacity // size)  # drawing may hold more rows than scoring does
            all_y = None if y is None else torch.cat([y] * together)
            calls = (tracer.decode(together * size, all_y, sample=True) for _ in range(rounds // together))
            drawn = [x for rows in calls for x in rows.split(size)]
            if model.missing:  # a cell is harder to foresee without its neighbours, so every other row loses some
                share = torch.rand(size, *[1] * len(model.shape)) * 0.7
                share[::2] = 0
                drawn = [x.masked_fill(torch.rand_like(x) < share, math.nan) for x in drawn]
            before = torch.get_rng_state()
            tracer.embed(Batch(drawn[0], y).pick(slice(1)))
            embeds_by_draws = not torch.equal(before, torch.get_rng_state())
        terms = torch.cat([self._terms(Batch(x, y)) for x in drawn])
        # Each term's usual value is a ridge regression on what the row lacks.
        lacks, present = _lacks(torch.cat(drawn)).to(terms), (~terms.isnan()).to(terms)
        gram = (present.T @ (lacks[:, :, None] * lacks[:, None]).flatten(1)).unflatten(1, (lacks.shape[1], -1))
        centre = terms.nanmean(0).nan_to_num(0)
        usual = torch.linalg.solve(gram + torch.eye(lacks.shape[1]).to(gram), (terms - centre).nan_to_num(0).T @ lacks)
        usual[:, 0] += centre
        return usual, (terms - lacks @ usual.T).square().nanmean(0).nan_to_num(0).clamp(min=0.01), embeds_by_draws

    def _excess(self, batch: Batch) -> Tensor:
        return self._terms(batch) - _lacks(batch.x).to(self.usual) @ self.usual.T

    def of_rows(self, batch: Batch) -> Tensor:
        """The row's excess, in standard deviations of a usual row that has the same holes."""
        excess = self._excess(batch)
        return excess.nansum(1) / (self.variance * ~excess.isnan()).sum(1).sqrt()

    def of_cells(self, batch: Batch) -> Tensor:
        """Each cell's excess in nats, and NaN for a hole."""
        excess = self._excess(batch)[:, :-1]
        if excess.numel() != batch.x.numel():
            raise ValueError("cells=True needs a decoder with a density for each cell, as an Independent one has")
        return excess.reshape(batch.x.shape)

    def _terms(self, batch: Batch) -> Tensor:
        """The surprise of each cell, or of the row if it has no parts, and then that of the latents."""
        tracer, rows = self.tracer, len(batch.x)
        with seeded(0, batch.x.device):  # a posterior with no formula for its mean averages draws
            z = tracer.embed(batch)
            site = tracer.data_site_at(tracer.structure.split(z), batch)
        found = _surprise(site)
        whole = found.numel() != batch.x.numel()
        cells = Run({}, {}, tracer.structure.plates, 1, rows).by_row(site, found, event=not whole)[0]
        cells = cells if whole else cells.masked_fill(batch.x.isnan().flatten(1), math.nan)
        latents = -tracer.prior_density(z, batch.y) if tracer.structure.has_density else cells.new_zeros(rows)
        return torch.cat([cells, latents[:, None].to(cells)], 1)


class StepAnomalies(Anomalies):
    """For ragged rows. What is usual is the same at every step, and the latents are one more cell of each."""

    TURNS = 4

    def _calibrate(self) -> tuple[Tensor, Tensor, bool]:
        tracer, model = self.tracer, self.tracer.model
        size = min(tracer.capacity, max(8, 8 * MOST // model.shape[0]))
        y = model.schema.typical_y(size, central_context(model))
        with seeded(0):
            rounds = range(min(16, math.ceil(8 * MOST / model.shape[0] / size)))
            terms = torch.cat(
                [self._terms(Batch(tracer.decode(size, y, sample=True), y)).flatten(0, 1) for _ in rounds]
            )
        usual = terms.nanmean(0).nan_to_num(0)
        return usual, (terms - usual).square().nanmean(0).nan_to_num(0).clamp(min=0.01), False

    def _excess(self, batch: Batch) -> Tensor:
        # A latent for each step leaves the decoder little noise, so a channel's usual surprise can be very large.
        return (self._terms(batch) - self.usual) / self._units()

    def _units(self) -> Tensor:
        return self.variance.sqrt().clamp(min=1) if self.tracer.model.config.stepwise else self.variance.new_ones(())

    def of_rows(self, batch: Batch) -> Tensor:
        excess = self._excess(batch)
        sums, variances = excess.nansum(1), self.variance / self._units() ** 2 * (~excess.isnan()).sum(1)
        if self.tracer.model.config.stepwise:  # the latents tell of all channels, so they weigh as much as those
            weight = math.sqrt(max(1, sums.shape[1] - 1))
            sums[:, -1] *= weight
            variances[:, -1] *= weight**2
        return sums.sum(1) / variances.sum(1).sqrt().clamp(min=1e-9)

    def of_cells(self, batch: Batch) -> Tensor:
        return self._excess(batch)[..., :-1].reshape(batch.x.shape)

    def _terms(self, batch: Batch) -> Tensor:
        """Each cell's surprise and then the latents', along the last of three axes."""
        tracer, x = self.tracer, batch.x
        stepwise, present = tracer.model.config.stepwise, before_the_end(x.isnan())
        z = tracer.embed(batch)
        latents = z.new_full(present.shape, math.nan)
        if tracer.structure.has_density and stepwise:
            site = tracer.run_at(tracer.structure.split(z), batch).model["z"]
            latents = -unwrap(site["fn"]).of_steps(site["value"]).where(present, math.nan)  # type: ignore[attr-defined]
        elif tracer.structure.has_density:
            latents[:, 0] = -tracer.prior_density(z, batch.y)

        def surprise(z: Tensor) -> Tensor:
            return _surprise(tracer.data_site_at(tracer.structure.split(z), batch)).reshape(x.shape)

        cells = z.new_zeros(()) if stepwise else surprise(z)
        if stepwise:  # its own latents would explain any cell away, so the cells take turns at being hidden
            turns = (torch.arange(x.shape[1])[:, None] + torch.arange(x.shape[2])).to(x.device) % self.TURNS
            for turn in range(self.TURNS):
                shown = Batch(x.masked_fill(turns == turn, math.nan), batch.y)
                z = tracer.embed(shown).unflatten(1, (x.shape[1], -1))
                z = z.where(before_the_end(shown.x.isnan())[..., None], one_step_late(z))  # a row may now end sooner
                cells = surprise(z.flatten(1)).where(turns == turn, cells)
            # A cell at either end is foreseen from one side alone, which doubles its squared error.
            is_end = (present.cumsum(1) == present.sum(1, keepdim=True)).index_fill(1, turns.new_zeros(1), True)
            cells = cells.where(~is_end[..., None] | (cells < 0), cells / 2)
        cells = cells.masked_fill(x.isnan(), math.nan).reshape(*present.shape, -1)
        return torch.cat([cells, latents[..., None].to(cells)], 2)


def _surprise(site: Site) -> Tensor:
    distribution, value = site["fn"], site["value"]
    return (
        distribution.surprise(value) if hasattr(distribution, "surprise") else -cells_of(distribution).log_prob(value)
    )


def _on_cpu(model: Model) -> Model:
    """The model, or a copy of it that takes none of its device's memory."""
    if first_tensor(model).is_cpu:
        return model
    copies: dict[int, Any] = {id(buffer): buffer.cpu() for buffer in model.buffers()}
    copies |= {id(weight): nn.Parameter(weight.detach().cpu(), weight.requires_grad) for weight in model.parameters()}
    return copy.deepcopy(model, copies)


def _lacks(x: Tensor) -> Tensor:
    """For each row: a one, the share of its cells that are missing and its square and, if they are few, which."""
    holes = x.isnan().flatten(1).float()
    share = holes.mean(1, keepdim=True)
    return torch.cat([torch.ones_like(share), share, share**2, holes[:, : 64 * (holes.shape[1] <= 64)]], 1)


def central_context(model: Model, scattered: int = 0) -> Tensor | None:
    """The centre of the contexts in training, if a part has noted it, or so many points `scattered` around it."""
    parts = [part for kind, part in model.parts.items() if not model.sees_label(kind) or not model.classes]
    scalers = [part.context for part in parts if isinstance(part, ContextPart) and part.context]
    if not (scalers and model.context):
        return None
    centre, scale = scalers[0].center[None].cpu(), scalers[0].scale.cpu()
    if scattered:
        centre = centre + scale * torch.randn(scattered, len(scale), generator=torch.Generator().manual_seed(0))
    return nn.functional.pad(centre, (0, model.context - len(scale)))
