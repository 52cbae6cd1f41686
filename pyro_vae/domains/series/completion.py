"""Filling the holes of series that have a latent for each step.

Those are far too many for draws to be weighed. A gap at the end needs no weights: the prior goes on from the latents
before it. Holes with later values get the Gaussian process that is closest to the model's own draws.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ...data import Batch, Ragged, Rows
from ...data.ragged import before_the_end
from ...data.rows import RaggedRows
from ...distributions import mean, unwrap
from ...inference import passes
from ...inference.anomalies import central_context
from ...inference.tracer import Tracer
from ...model import Model
from ...parts.steps import present_steps
from ...runtime import first_tensor, seeded, setting
from .channels import CONTINUOUS, positions_of
from .recurrent import usual_lags
from .smoother import Smoother

DRAWN_STEPS, LONGEST_DRAW = 2**17, 256  #: the Gaussian process is fitted to so many steps, in rows no longer than this
BLOCK = 400  #: the most numbers in the steps that it looks back on
WIDER = 8  #: a forecast takes a pass for each step, so it takes this many times the usual rows at once


class Completion:
    """Fills the holes of one call of `impute`.

    Args:
        model: The model.
        kinds: Those of its channels.
        window: If its rows were cut from long series: their length.
        samples: How many draws make an estimate.
        draws: How many copies to draw instead, if any.
    """

    def __init__(self, model: Model, kinds: list[str], window: int | None, samples: int, draws: int | None):
        self.model, self.tracer, self.window = model, Tracer(model), window
        self.samples, self.draws = samples, draws
        self.real = positions_of(kinds, CONTINUOUS)
        self.others = [k for k in range(len(kinds)) if k not in self.real]

    def __call__(self, rows: Rows) -> list[list[Tensor]]:
        """For each copy, the filled rows."""
        assert isinstance(rows, RaggedRows)
        ys: list[Tensor] = []

        def within(batch: Batch) -> Tensor:
            found = self._within(batch)
            ys.extend(() if batch.y is None else [batch.y.cpu()])
            return found

        padded = passes.per_cell(self.tracer, rows, within, self._copies_within())
        filled = [row[:, :length] for row, length in zip(padded, rows.x.lengths.tolist(), strict=True)]
        self._forecast(filled, torch.cat(ys) if ys else None, rows)
        return passes.by_copy(filled)

    # ---- Holes that come before a row's last value

    def _copies_within(self) -> int:
        """A real channel's estimate is linear, so one mirrored pair gives it exactly."""
        return self.draws or (2 * math.ceil(min(self.samples, 32) / 2) if self.others else 2)

    def _within(self, batch: Batch) -> Tensor:
        """The rows with those holes filled, and a second axis of copies."""
        x, present = batch.x, before_the_end(batch.x.isnan())
        x = x.to(torch.promote_types(x.dtype, first_tensor(self.model).dtype))
        holes, filled = x.isnan() & present[..., None], torch.stack([x] * (self.draws or 1), 1)
        if (holed := holes.flatten(1).any(1)).any():
            found = self._guesses(batch.pick(holed), present[holed]).to(x)
            filled[holed] = torch.where(holes[holed, None], found if self.draws else found.mean(1, True), filled[holed])
        return filled

    def _guesses(self, batch: Batch, present: Tensor) -> Tensor:
        """The process follows the real channels. Other kinds take it the latents too, from which they are decoded."""
        x, decoder, copies = batch.x, self.model.decoder, self._copies_within()
        guesses = x.new_zeros(len(x), copies, *x.shape[1:], dtype=torch.float64, device="cpu")
        followed, y = x[..., self.real].cpu().double(), self._numbers(batch.y, len(x))
        if self.others:
            has_others = ~x[..., self.others].isnan().all(2, keepdim=True)
            is_sure = has_others & ~x[..., self.real].isnan().any(2, keepdim=True)
            z = self.tracer.embed(batch).unflatten(1, (x.shape[1], -1))
            followed = torch.cat([followed, z.where(is_sure, math.nan).cpu()], 2)
        found = followed.new_zeros(len(x), copies, *followed.shape[1:])
        smoother = self.tracer.remembered("smoother", self._fit_smoother)
        patterns = followed.isnan().flatten(1).unique(dim=0, return_inverse=True)[1]
        for alike in patterns.argsort().split(patterns.bincount().tolist()):
            end = int(present[alike.to(x.device)].sum(1).max())
            found[alike, :, :end] = smoother.fill(followed[alike, :end], y[alike], copies, mirrored=not self.draws)
        if self.others:
            z, own = found[..., len(self.real) :].transpose(0, 1).to(z), self._posterior_draws(batch, copies)
            guesses = self._decoded(own.where(has_others, z), batch.y).transpose(0, 1).cpu().double()
        real = found[..., : len(self.real)]
        tidy = self.draws and hasattr(decoder, "tidied")
        guesses[..., self.real] = decoder.tidied(real) if tidy else real  # type: ignore[operator]
        return guesses

    def _fit_smoother(self) -> Smoother:
        model = self.model
        steps, device = min(max(model.shape[0], 4), LONGEST_DRAW), first_tensor(model).device
        count = min(DRAWN_STEPS // steps, 4096)
        y = model.schema.typical_y(count, central_context(model, count))
        y = None if y is None else y.to(device)
        with seeded(0, device), setting(present_steps, torch.ones(count, steps, dtype=torch.bool, device=device)):
            given = model.prepare(None, y)[1]
            z = model.run_prior(given).sample()
            series = model.run_decoder(z, given).sample()[..., self.real].cpu().double()
        series = torch.cat([series, z.cpu()], 2) if self.others else series
        lags = max(1, min(usual_lags(steps), steps - 1, BLOCK // series.shape[2]))
        return Smoother(series, self._numbers(y, count), lags, not self.window)

    def _numbers(self, y: Tensor | None, rows: int) -> Tensor:
        ones = torch.ones(rows, 1, dtype=torch.float64, device="cpu")
        return ones if y is None else torch.cat([ones, self.model.schema.one_hot(y.cpu(), ones.dtype)], 1)

    # ---- Holes after it

    def _forecast(self, filled: list[Tensor], y: Tensor | None, rows: Rows) -> None:
        """Fill the ends of these rows, in place."""
        tails, owners = [], []
        # Rows of like length go together, since a batch takes a pass for each step after its first gap begins.
        for position, row in sorted(enumerate(filled), key=lambda pair: pair[1].shape[1]):
            if row[0, -1].isnan().all():
                end = int(before_the_end(row[:1].isnan()).sum())
                tails += list(row[:, max(0, end - (self.window or end)) :])  # training never looked further back
                owners += [position] * len(row)
        if tails:
            wanted = RaggedRows(rows.schema, Ragged.of(tails), None if y is None else y[owners], ready=True)
            count = 1 if self.draws else self.samples
            for tail, found in zip(
                tails, passes.per_cell(self.tracer, wanted, self._onwards, math.ceil(count / WIDER)), strict=True
            ):
                tail.copy_(torch.where(tail.isnan(), found[: len(tail)], tail))

    def _onwards(self, batch: Batch) -> Tensor:
        known, count = before_the_end(batch.x.isnan()), 1 if self.draws else self.samples
        most, total = WIDER * self.tracer.draws_at_once(batch), torch.zeros((), dtype=torch.float64, device="cpu")
        with setting(present_steps, torch.ones_like(known)):
            prior: Any = unwrap(self.tracer.prior_given(batch.y))
        for start in range(0, count, most):
            z = prior.continued(self._posterior_draws(batch, min(most, count - start)), known)
            total = total + self._decoded(z, batch.y).cpu().double().sum(0)
        return total / count

    # ---- Both

    def _posterior_draws(self, batch: Batch, count: int) -> Tensor:
        return self.tracer.posterior_draws(batch, count).unflatten(2, (batch.x.shape[1], -1))

    def _decoded(self, z: Tensor, y: Tensor | None) -> Tensor:
        likelihood = self.model.run_decoder(z, self.model.prepare(None, y)[1])
        return likelihood.sample() if self.draws else mean(likelihood)
