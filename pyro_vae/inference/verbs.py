"""Everything that is asked of a trained model: likelihoods, embeddings, reconstructions and draws."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.kernels import fast_products
from ..data import Batch, Rows
from ..data.batch import move
from ..data.containers import as_array, take
from ..data.ragged import before_the_end
from ..data.survey import EvenSample
from ..distributions.mixtures import responsibilities
from ..limits import integer
from ..model import Model
from ..parts.python_state import is_built_in
from ..parts.steps import present_steps
from ..progress import Bar
from ..runtime import CPU, first_tensor, is_ours, on_its_device, running, setting, warn
from . import completion, conditioning, labels
from .anomalies import Anomalies, StepAnomalies
from .estimates import active_units, check_normalised, check_rows_apart
from .noise import through_noise
from .passes import Cells, by_copy, joined, per_cell, per_row, refuse_unseen
from .relabelling import Changes, Relabelling
from .report import Report, make_report
from .tracer import CPU_CELLS, Tracer


def _open_to_score(tracer: Tracer, data: Any) -> Rows:
    """The rows, for a verb that rests on a score for each."""
    rows = tracer.open(data)
    if names := tracer.structure.enumerated:
        warn(f"the site {names[0]!r} asks for enumeration, but this verb draws it: more samples come closer to the sum")
    if not is_built_in(tracer.model):
        with running(tracer.model):
            check_rows_apart(tracer, _any_labels(tracer.model, rows.schema.usual(rows.head(8))))
    return rows


def _samples(tracer: Tracer, samples: int | None) -> int:
    """The draws for each row. An estimated density takes as long as dozens of passes through the decoder."""
    return integer("samples", (1 if tracer.structure.estimated else 100) if samples is None else samples)


def log_prob(model: Model, data: Any, samples: int | None, noise: Tensor | None = None) -> Tensor:
    samples = _samples(tracer := Tracer(model), samples)
    if not tracer.structure.estimated:
        tracer.require_density()
    return per_row(
        tracer,
        _open_to_score(tracer, data),
        lambda batch: labels.estimates(tracer, batch, samples, noise=noise)[:, 0],
        samples,
        guess=False,
    )


def evaluate(model: Model, data: Any, samples: int | None) -> Report:
    samples = _samples(tracer := Tracer(model), samples)
    structure, some = tracer.structure, EvenSample(max(64, min(1024, CPU_CELLS // tracer.structure.width)))
    trusted = is_ours(model.prior) and not model.overrides_statement()

    cells: list[int] = []

    def measure(batch: Batch) -> Tensor:
        if structure.has_density and not trusted and not some.seen:
            check_normalised(tracer, _any_labels(model, model.schema.usual(batch)))
        found = labels.estimates(tracer, batch, samples, split=structure.splits)
        cells.append(int((~batch.x.isnan()).sum()))
        some.add(model.schema.usual(batch).to(CPU))
        return found

    table = per_row(tracer, _open_to_score(tracer, data), measure, samples, guess=False)
    with running(model):
        active = active_units(tracer, _any_labels(model, Batch.join(some.pieces)))
    countable = structure.support is not None and structure.support.is_discrete
    return make_report(structure, table, samples, active, sum(cells) if countable else 0)


def anomaly(model: Model, data: Any, cells: bool) -> Cells:
    tracer = Tracer(model)
    tracer.require_own_training("anomaly")
    rows = _open_to_score(tracer, data)
    with running(model), fast_products():
        scores = StepAnomalies(tracer) if model.schema.ragged else Anomalies(tracer)
    if cells:
        return per_cell(scores.tracer, rows, scores.of_cells, any_units=True)
    return per_row(scores.tracer, rows, scores.of_rows, any_units=True)


def embed(model: Model, data: Any, short: bool = False) -> Tensor:
    tracer = Tracer(model)
    rows, guess = tracer.open(data, scored=False), model.sees_label("encoder")
    of_batch = tracer.embed_briefly if short else tracer.embed_evenly
    return per_row(tracer, rows, lambda batch: of_batch(_any_labels(model, batch)), guess=guess)


def predict(model: Model, data: Any) -> Tensor:
    """Each row's probabilities over the labels."""
    if not model.classes:
        raise ValueError("predict needs a model with labels: build it with classes")
    tracer = Tracer(model)
    return predicted(tracer, tracer.open(data))


def predicted(tracer: Tracer, rows: Rows) -> Tensor:
    return per_row(tracer, rows, lambda batch: labels.probabilities(tracer, batch), labels.DRAWS, guess=False)


def _any_labels(model: Model, batch: Batch) -> Batch:
    """The batch with a label in place of each unknown one, for what does not depend on which."""
    if batch.y is None or model.schema.unlabelled(batch.y) is None:
        return batch
    return Batch(batch.x, model.schema.fill_labels(batch.y, int(model.schema.shares().argmax())))


def reconstruct(model: Model, data: Any, sample: bool = False, y: Any = None) -> Cells:
    tracer, done = Tracer(model), 0
    tracer.require_own_training("reconstruct")
    rows = tracer.open(data, scored=False)
    if y is not None:
        y = chosen_y(model, y, len(rows.check() if rows.index is None else rows), partial=True)
        if model.config.conditioned == ("encoder",) and not model.overrides_statement():
            raise ValueError("y would change nothing, since only the encoder sees it: add 'decoder' to conditioned")
    relabel = Relabelling(tracer) if "prior" in model.config.conditioned else None
    changes = Changes(model)

    def compute(batch: Batch) -> Tensor:
        nonlocal done
        z = tracer.posterior_draws(batch, 1)[0] if sample else tracer.embed(batch)
        new_y, present = batch.y, before_the_end(batch.x.isnan()) if model.config.stepwise else None
        if y is not None and batch.y is not None:
            new_y = _completed(model, move(y[done : done + len(z)], z.device), batch.y)
            changes.add(batch.y, new_y)
            with setting(present_steps, present):
                z = relabel(z, batch.y, new_y) if relabel else z
        found = tracer.decode(z, new_y, x=batch.x)
        done += len(z)
        return found if present is None else found.where(present[..., None], math.nan)

    found = per_cell(tracer, rows, compute)
    changes.review()
    return _blank_unknown(model, found)


def _completed(model: Model, y: Tensor, own: Tensor) -> Tensor:
    """`y`, with the rows' `own` wherever it leaves something open."""
    if model.schema.classes:
        y = model.schema.fill_labels(y, model.schema.labels(own))
    return torch.where(y.isnan(), own, y)


def impute(model: Model, data: Any, samples: int, draws: int | None) -> list[Cells]:
    """The rows with their holes filled, once or for each of `draws`."""
    if not model.missing:
        raise ValueError("impute needs a model built with missing=True")
    tracer, copies = Tracer(model), 1 if draws is None else integer("draws", draws)
    tracer.require_own_training("impute")
    count = max(integer("samples", samples), 5 * copies if draws else 1)
    if (own := model.schema.domain.impute(model, data, samples, draws)) is not None:
        return own
    if tracer.structure.coupled:  # then no draws of z are weighed
        count = 1
    else:
        tracer.require_density()

    def compute(batch: Batch) -> Tensor:
        exact = torch.float64 if tracer.structure.coupled else first_tensor(model).dtype
        x = torch.stack([batch.x.to(CPU, torch.promote_types(batch.x.dtype, exact))] * copies, 1)
        holed = batch.x.isnan().flatten(1).any(1)
        if holed.any():
            some, holed = batch.pick(holed), holed.cpu()
            found = (
                completion.complete(tracer, some, count, copies)
                if draws
                else completion.estimate(tracer, some, count)[None].cpu()
            )
            found = _blank_unknown(model, found.flatten(0, 1)).reshape(found.shape).transpose(0, 1)
            x[holed] = torch.where(x[holed].isnan(), found.to(x.dtype), x[holed])
        return x

    filled = by_copy(per_cell(tracer, _open_to_score(tracer, data), compute, count))
    if left := [cell for cell in model.schema.empty_cells if filled[0].flatten(1)[:, cell].isnan().any()]:
        more = f" and {len(left) - 1} more" if len(left) > 1 else ""
        warn(f"{model.schema.name(left[0])}{more} had no value in training, so NaN is left there")
    return filled


def sample(
    model: Model, count: int, y: Tensor | None, given: Any, where: Callable[[Any], Any] | None, temperature: float = 1
) -> Cells:
    """Draws from the model in which some columns have the `given` values, and for which `where` is true."""
    if not isinstance(given, Mapping):
        raise TypeError('given must be a dict of columns and their values, such as {"job": "fixed"}')
    if where is not None and not callable(where):
        raise TypeError('where must be a function of the rows, such as lambda rows: rows["age"] > 60')
    if given and model.schema.ragged:
        raise ValueError("given fixes the columns of a table. For rows with steps use where, or impute with draws")
    if given and temperature != 1:
        raise ValueError("given weighs draws by the model's own density, so it takes no temperature: use where")
    if given and not model.missing:
        raise ValueError("given needs a model built with missing=True, as VAE.from_data builds one for a table")
    if (given or where) and model.schema.unlabelled(y) is not None:
        raise ValueError("given and where need y: a label that is drawn by itself would not depend on them")
    partial = model.schema.partial_rows(given, count) if given and count else None

    def draw(places: Tensor) -> Cells:
        own_y = y if y is None or len(y) == 1 else y[places]
        if partial is None:
            return decode(model, len(places), own_y, sample=True, temperature=temperature)
        x, cells = partial
        return _blank_unknown(model, _sample_given(model, len(places), x if len(x) == 1 else x[places], own_y, cells))

    if where is None or not count:
        return draw(torch.arange(count))
    return conditioning.passing(
        draw, lambda x: where(model.schema.restore(x.clone() if isinstance(x, Tensor) else x)), count
    )


def _sample_given(model: Model, count: int, x: Tensor, y: Tensor | None, given: Tensor) -> Tensor:
    """`count` draws whose `given` cells are as in `x`. That and `y` each have one row, or one for each draw."""
    tracer = Tracer(model)
    alike = len(x) == 1 and (y is None or bool((y == y[0]).all()))  # then one set of weighted draws serves all rows
    rows = 1 if alike else count
    wanted = Batch(x.expand(rows, *model.shape), None if y is None else y[:rows].expand(rows, *y.shape[1:]))
    if tracer.structure.coupled:
        with running(model):
            return conditioning.weighed_rows(tracer, wanted, given, count)
    if (holes := (x.isnan() & given).flatten(1).any(0)).any():
        name = model.schema.name(int(holes.nonzero()[0]))
        raise ValueError(f"{name} cannot be given a hole, since this decoder draws none")
    tracer.require_density()
    samples, draws = (min(max(2000, count), 50_000), count) if alike else (300, 1)

    def compute(batch: Batch) -> Tensor:
        found, x = completion.complete(tracer, batch, samples, draws), batch.x.cpu()
        return torch.where(x.isnan(), found, x).to(found.dtype).transpose(0, 1)

    return per_row(tracer, tracer.open(wanted), compute, samples).flatten(0, 1)


def _blank_unknown(model: Model, x: Tensor) -> Tensor:
    """`x` with NaN in the cells of which training saw no value, since anything there would be invented."""
    if not model.schema.empty_cells:
        return x
    cells = torch.tensor(model.schema.empty_cells, device=x.device)
    x = x if x.is_floating_point() else x.float()  # codes may come as integers
    return x.flatten(1).index_fill(1, cells, math.nan).reshape(x.shape)


def chosen_y(model: Model, y: Any, count: int, *, partial: bool = False) -> Tensor | None:
    """A `y` for each of `count` rows, from the one or many that a caller asked for. A label may be unknown.

    If it is `partial`, so may any of a context, as NaN.
    """
    schema = model.schema
    if not schema.y_width:
        if y is not None:
            raise ValueError("y was given, but the model is not conditional: build it with classes or context")
        return None
    y = schema.conditions(None, count) if y is None else schema.read_y(take(schema.y_array(y)), count, check=False)
    schema.check_conditions(y.nan_to_num(0, math.inf, -math.inf) if partial else y, unknown=True)
    refuse_unseen(model, y, "drawn")
    return y


def decode(model: Model, z: Tensor | int, y: Tensor | None, *, sample: bool = False, temperature: float = 1) -> Cells:
    """The mean of the data, or a draw of it, at each of the embeddings `z`, or at that many draws from the prior."""
    tracer, anchor = Tracer(model), first_tensor(model)
    count = z if isinstance(z, int) else len(z)
    if not sample:
        tracer.require_own_training("generate, decode and interpolate")
    if y is not None and isinstance(z, int) and count:
        y = labels.drawn(model.schema, y.expand(count, *y.shape[1:]))
    if not count:
        return anchor.new_empty(0, *model.shape, device="cpu")

    def compute(rows: slice) -> Tensor:
        latents = rows.stop - rows.start if isinstance(z, int) else z[rows].to(anchor)
        found = tracer.decode(
            latents, y if y is None or len(y) == 1 else y[rows], sample=sample, temperature=temperature
        )
        bar.update(len(found))
        return found

    with running(model), Bar(count, delay=2, leave=False, unit="row") as bar:
        pieces = tracer.in_pieces(count, lambda: tracer.drawing_capacity if sample else tracer.capacity, compute)
        if model.schema.ragged:
            return [row for piece in pieces for row in piece]
        return _blank_unknown(model, joined(pieces, count))


def decode_given(model: Model, z: Any, y: Any) -> Cells:
    """`decode`, for the embeddings and the `y` of a caller."""
    size, z = Tracer(model).structure.size, take(as_array(z))
    if model.config.grid and z.shape[-3:] == model.config.grid:
        z = F.pad(z.flatten(-3), (0, model.config.outline))
    if z.shape != (size,) and z.shape[1:] != (size,) and not (size == 1 and z.ndim < 2):
        raise ValueError(f"z has shape {tuple(z.shape)}, but must have {size} columns, as embed gives them")
    if not z.isfinite().all():
        raise ValueError("z holds NaN or infinity")
    z = z.reshape(-1, size).to(first_tensor(model).dtype)
    y = chosen_y(model, y, len(z))
    if model.schema.unlabelled(y) is not None and model.sees_label("decoder"):
        raise ValueError("the decoder is conditional, and y is missing: give a label for each row, or one for all")
    return decode(model, z, _any_labels(model, Batch(z, y)).y)


def clusters(model: Model, data: Any) -> Tensor:
    tracer = Tracer(model)
    if model.config.stepwise:
        raise ValueError("clusters needs one z for each row: build the model with VAE.from_data(data, prior='mixture')")

    def compute(batch: Batch) -> Tensor:
        for site in tracer.prior_sites(len(batch.x), batch.y, tracer.embed(batch)).values():
            if (shares := responsibilities(site["fn"], site["value"])) is not None:
                return shares.reshape(len(batch.x), -1)
        raise ValueError(
            "clusters needs a prior that is a mixture: build the VAE with prior='mixture', or give a trained one "
            "such a prior by with_prior"
        )

    return per_row(tracer, tracer.open(data, scored=False), compute)


def prior_draws(model: Model, count: int, y: Tensor | None) -> Tensor:
    """Draws from the prior, laid out as embeddings."""
    with running(model):
        return Tracer(model).prior_draws(count, y).cpu()


def one_example(tracer: Tracer, name: str, data: Any) -> Batch:
    """The argument `name` as a batch of one row, on the model's device."""
    rows = tracer.open(data, scored=False).check()
    if len(rows) != 1:
        raise ValueError(f"{name} must be one example, not {len(rows)}")
    with running(tracer.model):
        return labels.likeliest(tracer, next(rows.read(1)).to(first_tensor(tracer.model).device))


def interpolate(model: Model, a: Any, b: Any, steps: int) -> Cells:
    tracer, anchor = Tracer(model), first_tensor(model)
    fractions = torch.linspace(0, 1, integer("steps", steps, 2))[:, None].to(anchor)
    ends = one_example(tracer, "a", a), one_example(tracer, "b", b)
    with running(model):
        start, stop = (tracer.structure.split(tracer.embed_evenly(end)) for end in ends)
    z = torch.cat(
        [site.between(start[name], stop[name], fractions) for name, site in tracer.structure.latents.items()], 1
    )
    y, last = ends[0].y, ends[1].y
    if y is not None and last is not None and not torch.equal(y, last):
        y, last = (model.schema.one_hot(own, anchor.dtype) for own in (y, last))
        y = y + fractions * (last - y)
    if model.config.grid and not model.overrides_statement():  # a straight line would only cross-fade two pictures
        with running(model), on_its_device(model), fast_products():
            z = through_noise(model, z, y)
    return decode(model, z, y)
