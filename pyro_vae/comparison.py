"""Variants of a model, trained alike under several seeds."""

import copy
import html
import inspect
import math
import re
import reprlib
import statistics
import traceback
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from . import plot
from .choosing import choose
from .data.labels import UNKNOWN
from .data.survey import survey
from .files import PathLike
from .inference.report import Report
from .inference.tracer import Tracer
from .limits import integer
from .runtime import cpu_by_default, first_tensor, seeded, warn
from .training import History, Request
from .vae import VAE

Variant = Mapping[str, Any] | Callable[[], VAE]
_OF_MODEL = inspect.signature(VAE).parameters.keys()
_OF_FIT = inspect.signature(VAE.fit).parameters.keys() - {"self", "data", "run_dir", "resume"}


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It prints as a table of means over the seeds, each ± their standard deviation.

    Attributes:
        reports: For each variant, the `Report` on the test rows under each seed.
        histories: The same for the `History`, whose `run_dir` holds the model if the runs were recorded.
        failures: For each variant that failed, the error under each such seed. Those seeds are in neither list.
    """

    reports: dict[str, list[Report]]
    histories: dict[str, list[History]]
    failures: dict[str, dict[int, Exception]] = field(default_factory=dict)

    def figures(self) -> dict[str, dict[str, list[float]]]:
        """For each column of the table and each variant, the value under each seed. A withheld one is NaN."""

        def negated(value: float | None) -> float:
            return math.nan if value is None else -value

        reports = self.reports.items()
        return {
            "-ELBO": {name: [negated(r.elbo) for r in runs] for name, runs in reports},
            "negative log-likelihood": {name: [negated(r.log_likelihood) for r in runs] for name, runs in reports},
            "active units": {name: [r.active_units for r in runs] for name, runs in reports},
            "seconds": {name: [history.seconds[-1] for history in runs] for name, runs in self.histories.items()},
        }

    def plot(self) -> plot.Picture:
        """A panel for each column, with a dot for each seed."""
        return plot.charts.spreads(self.figures())

    def _table(self) -> list[list[str]]:
        figures = self.figures()
        rows = [
            [name, *map(_cell, (column[name] for column in figures.values()), (2, 2, 1, 0), strict=True)]
            for name in self.reports
        ]
        for row in rows:  # a mean over the seeds that happened to work would flatter it
            if failed := self.failures.get(row[0]):
                row[0] += f" (failed under {len(failed)} of {len(failed) + len(self.reports[row[0]])} seeds)"
        return [["variant", *figures], *rows]

    def __repr__(self) -> str:
        table = self._table()
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        return "\n".join(
            "   ".join([name.ljust(first), *map(str.rjust, cells, widths, strict=True)]) for name, *cells in table
        )

    def _repr_html_(self) -> str:
        rows = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for k, row in enumerate(self._table())
            for tag in ["td" if k else "th"]
        )
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _cell(values: list[float], digits: int) -> str:
    if not values or any(map(math.isnan, values)):
        return "-"
    spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 and all(map(math.isfinite, values)) else ""
    return f"{statistics.fmean(values):.{digits}f}{spread}"


class _Scored(NamedTuple):
    """What a variant's likelihood is of."""

    columns: list[Hashable]
    identity: str  #: of the test rows, as the model takes them
    discrete: bool


class _Prepared(NamedTuple):
    make: Callable[[], VAE]
    options: dict[str, Any]  #: of `fit`
    scored: _Scored


@cpu_by_default
def compare(
    variants: Mapping[str, Variant],
    train: Any,
    test: Any,
    *,
    seeds: int | Iterable[int] = 3,
    samples: int | None = None,
    run_dir: PathLike | None = None,
    **shared: Any,
) -> Comparison:
    """Train each variant under each seed, and evaluate it on the test rows.

    All variants must score the same values. A run that fails is named in a warning and the table; the rest go on.

    Args:
        variants: For each name, arguments of `VAE.from_data` and of `fit`, or a function that makes the model. The
            prior is `normal` unless it is named.
        train: The training rows, in any container.
        test: The rows to evaluate on.
        seeds: How many seeds, counted from 0, or the seeds themselves.
        samples: The draws for each log-likelihood, as in `evaluate`.
        run_dir: A folder for the runs. Called again, `compare` resumes them, and trains only what is left.
        shared: Arguments of `fit`, or of `VAE`, for every variant that does not give its own.

    Example:
        ```python
        from pyro_vae import compare, datasets

        train, test = datasets.mnist()
        result = compare({"normal": {}, "maf": {"prior": "maf"}}, train, test, seeds=2, samples=10, epochs=3)
        print(result, result.plot().save("priors.png"))
        ```
    """
    chosen = list(seeds) if isinstance(seeds, Iterable) else list(range(integer("seeds", seeds)))
    chosen = [integer("each of seeds", seed, 0) for seed in chosen]
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"seeds must be a count, or different integers, not {chosen}")
    if not isinstance(variants, Mapping) or not variants:
        raise TypeError(
            'variants must be a dict of names and arguments, such as {"normal": {}, "maf": {"prior": "maf"}}'
        )
    if samples is not None:
        integer("samples", samples)
    plans = {str(name): _prepare(str(name), variant, shared, train, test) for name, variant in variants.items()}
    _require_same_values({name: plan.scored for name, plan in plans.items()})

    result = Comparison({name: [] for name in plans}, {name: [] for name in plans})
    for seed in chosen:  # seed by seed, so that a change in the machine's speed hits all variants alike
        for name, (make, options, _) in plans.items():
            folder = None if run_dir is None else Path(run_dir, _folder_name(name), f"seed{seed}")
            try:
                with seeded(seed):
                    vae = make()
                    history = vae.fit(train, run_dir=folder, resume=folder is not None, **options)
                with seeded(seed, first_tensor(vae).device):
                    result.reports[name].append(vae.evaluate(test, samples))
                result.histories[name].append(history)
            except Exception as error:  # a user's part may raise any kind
                error.add_note(f"This is the variant {name!r}, under the seed {seed}.")
                traceback.clear_frames(error.__traceback__)  # or they would keep the model in memory
                result.failures.setdefault(name, {})[seed] = error
                warn(f"the variant {name!r} failed under the seed {seed}: {type(error).__name__}: {error}")
    if not any(result.reports.values()):
        raise next(iter(result.failures.values()))[chosen[0]]
    return result


def _prepare(name: str, variant: Variant, shared: dict[str, Any], train: Any, test: Any) -> _Prepared:
    """The variant, which is tried now, and not after the others have trained."""
    if isinstance(variant, VAE) or not (isinstance(variant, Mapping) or callable(variant)):
        raise TypeError(f"the variant {name!r} must be a dict of arguments, or a function that makes a new VAE")
    given = shared | dict(variant) if isinstance(variant, Mapping) else shared
    arguments = {key: value for key, value in given.items() if key in _OF_MODEL}
    options = {key: value for key, value in given.items() if key in _OF_FIT}
    hints = {key: value for key, value in given.items() if key not in {*_OF_MODEL, *_OF_FIT, "domain"}}
    if hints and not isinstance(variant, Mapping) and hints.keys() != {"types"}:
        raise TypeError(f"the variant {name!r} is a function, so it cannot take {', '.join(hints)}")

    def make() -> VAE:  # a module among the arguments must not carry its training over to the next seed
        return VAE(**copy.deepcopy(arguments)) if isinstance(variant, Mapping) else variant()

    try:
        if isinstance(variant, Mapping):
            arguments = choose(train, given.get("domain"), hints, {"prior": "normal"} | arguments)[0]
        Request(**{f.name: options[f.name] for f in fields(Request) if f.name in options})
        with seeded(0):
            tracer = Tracer(make())
            tracer.require_elbo()
            training = tracer.open(train)
            if (labels := survey(training).labels) is not None and (labels == UNKNOWN).all():
                raise ValueError("the model is conditional, and y is missing: give the rows in a pair (x, y)")
            rows = tracer.open(test, schema=training.schema)
            scored = _Scored(rows.schema.columns or [], survey(rows).identity(), rows.schema.support.is_discrete)
    except (ValueError, TypeError) as error:
        error.add_note(f"This is the variant {name!r}.")
        raise
    return _Prepared(make, options, scored)


def _require_same_values(variants: dict[str, _Scored]) -> None:
    (first, ours), *others = variants.items()
    for name, theirs in others:
        if apart := set(ours.columns) ^ set(theirs.columns):
            cause = f"only one models the columns {reprlib.repr(sorted(map(str, apart)))}"
        elif ours.identity != theirs.identity:
            cause = "they read the rows as different values, as with other types or units"
        elif ours.discrete != theirs.discrete:
            cause = "one gives a probability and the other a density"
        else:
            continue
        raise ValueError(
            f"the likelihoods of the variants {first!r} and {name!r} cannot be compared, since {cause}: give both "
            "the same types and the same kind of decoder"
        )


def _folder_name(name: str) -> str:
    """One that is safe on any system, and differs for different names even where case is ignored."""
    plain = re.sub(r"[^a-z0-9_]+", "-", name.lower()).strip("-")[:40]
    reserved = re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d|", plain)  # Windows has devices of these names
    return plain if plain == name and not reserved else f"{plain}-{zlib.crc32(name.encode()):08x}".lstrip("-")
