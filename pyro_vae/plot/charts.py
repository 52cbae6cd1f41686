"""Charts. They never touch pyplot, so they leave its backend and its list of figures alone."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import Display
from ..data.containers import as_numpy
from ..inference import passes, verbs
from ..inference.summaries import shortened
from ..inference.tracer import Tracer
from ..limits import integer
from ..model import Model
from ..runtime import cpu_by_default, first_tensor, running, seeded
from ..training import History
from .picture import Picture

PANELS = 16  #: the most columns that get a panel each
STRIPS = 100  #: the most ragged rows that get a panel each
POINTS = 5000  #: the most rows in a scatter


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # slow to import

    return Figure((width, height), dpi=110)


def _panels(x: Tensor, names: list[Hashable] | None) -> tuple[Any, list[tuple[int, Any]]]:
    """A titled panel for each column or, if there are many, for those that most often differ from row to row."""
    changes = (x[1:] != x[:-1]) & ~x[1:].isnan() & ~x[:-1].isnan()
    columns = changes.sum(0).argsort(descending=True, stable=True)[:PANELS].sort().values.tolist()
    across = min(4, len(columns))
    down = math.ceil(len(columns) / across)
    figure = _figure(2.4 * across + 0.6, 1.9 * down + 0.8)
    figure.subplots_adjust(
        0.6 / figure.get_figwidth(), 0.8 / figure.get_figheight(), 0.98, 1 - 0.3 / figure.get_figheight(), 0.3, 0.5
    )
    panels = [(column, figure.add_subplot(down, across, k + 1)) for k, column in enumerate(columns)]
    for column, axes in panels:
        axes.set_title(str(names[column]) if names else f"column {column}", fontsize=9, parse_math=False)
        axes.tick_params(labelsize=7)
    return figure, panels


def history(history: History) -> Picture:
    """The training loss and the held-out loss over the epochs."""
    if not len(history):
        raise ValueError("the history has no epochs: call fit first")
    figure = _figure(6, 3.8)
    unit = "−ELBO, nats per row" if history.is_elbo else "loss per row, with the prior's own"
    axes = figure.add_axes((0.13, 0.13, 0.84, 0.83), xlabel="epoch", ylabel=unit)
    curves = {"training": np.array(history.train_loss), "held out": np.array(history.val_loss)}
    for label, values in curves.items():
        if np.isfinite(values).any():
            axes.plot(np.arange(1, len(history) + 1), values, ".-" if len(history) < 50 else "-", label=label)
    if history.best_epoch:
        axes.axvline(history.best_epoch, color="grey", linestyle=":", label="kept")
    later = np.concatenate([values[math.ceil(len(history) / 20) :] for values in curves.values()])
    later = later[np.isfinite(later)]
    if len(history) >= 5 and len(later) and (margin := np.ptp(later) / 15):  # the first epochs would flatten the rest
        axes.set_ylim(later.min() - margin, later.max() + margin)
    axes.locator_params("x", integer=True)
    if axes.lines:
        axes.legend(frameon=False, loc="upper right")
    return Picture(figure=figure)


@cpu_by_default
def marginals(vae: Model, data: Any) -> Picture:
    """Histograms of real against generated values, for up to 16 columns."""
    rows = Tracer(vae).open(data, scored=False)
    steps = vae.shape[0] if vae.schema.ragged else 1  # those of ragged rows are pooled
    real = rows.subset(rows.spread(max(16, 4 * POINTS // (steps + 3)))).head(POINTS)
    repeats = math.ceil(1000 / len(real.x) / steps)
    y = None if real.y is None else torch.cat([real.y] * repeats)
    x, drawn, names = real.x.cpu(), verbs.decode(vae, repeats * len(real.x), y, sample=True), vae.schema.columns
    if vae.schema.ragged:
        x, drawn = (torch.cat(list(side)).reshape(-1, math.prod(vae.shape[1:])) for side in (x, drawn))
        names = [vae.schema.domain.display(position).name for position in range(x.shape[1])]
    x, drawn = x.flatten(1), drawn.flatten(1)
    figure, panels = _panels(x, names)
    for column, axes in panels:
        sides = [values[values.isfinite()].double().numpy() for values in (x[:, column], drawn[:, column])]
        both = np.concatenate(sides)
        both = both if len(both) else np.zeros(1)  # a column without values
        low, high = np.quantile(both, [0.005, 0.995], method="nearest")
        levels = len(vae.schema.domain.display(column).levels)
        low, high = (0, levels - 1) if levels else (low, high)
        counted = high - low <= 30 and (both % 1 == 0).all()
        edges = np.arange(low - 0.5, high + 1) if counted else np.histogram_bin_edges(both, 24, (low, high))
        for values, label in zip(sides, ("real", "generated"), strict=True):
            shares = np.histogram(values, edges)[0] / max(1, len(values))
            axes.stairs(
                shares,
                edges,
                fill=label == "real",
                alpha=0.5 if label == "real" else 1,
                label=label,
                color="C0" if label == "real" else "C1",
            )
        axes.set_yticks([])
        _name_ticks(axes, vae.schema.domain.display(column))
    figure.legend(*panels[0][1].get_legend_handles_labels(), loc="lower center", ncols=2, frameon=False)
    return Picture(figure=figure)


def _name_ticks(axes: Any, display: Display) -> None:
    """Mark the horizontal axis with names or dates, in place of the model's numbers."""
    low, high = axes.get_xlim()
    if display.levels:
        ticks = np.linspace(0, len(display.levels) - 1, min(len(display.levels), 8)).round()
        labels = [display.levels[int(tick)][:10] for tick in ticks]
    elif display.is_time:
        ticks = low + (high - low) * np.array([0.2, 0.8])
        labels = list(np.datetime_as_string(ticks.astype("datetime64[s]"), "s" if high - low < 3 * 86400 else "D"))
    else:
        return
    axes.set_xticks(ticks, labels, parse_math=False, rotation=25 if len(ticks) > 3 else 0, fontsize=6)


def strips(vae: Model, rows: Sequence[Tensor], across: int = 4, beside: Sequence[Tensor] | None = None) -> Picture:
    """A panel for each ragged row, as its domain draws it, perhaps beside its reconstruction."""
    integer("the number of rows with steps in one picture", len(rows), 1, STRIPS)
    across = min(across, len(rows))
    down = math.ceil(len(rows) / across)
    figure = _figure(2.6 * across + 0.6, (2.0 if len(vae.shape) > 1 else 0.9) * down)
    figure.set_layout_engine("constrained")
    for k, row in enumerate(rows):
        axes = figure.add_subplot(down, across, k + 1)
        vae.schema.domain.draw(axes, row.cpu(), None if beside is None else beside[k].cpu())
        axes.tick_params(labelsize=7, labelleft=k % across == 0)
    return Picture(figure=figure)


def agreement(x: Tensor, decoded: Tensor, names: list[Hashable] | None) -> Picture:
    """Each column's reconstruction against its real value."""
    figure, panels = _panels(x, names)
    for column, axes in panels:
        axes.scatter(x[:, column], decoded[:, column], s=8)
        axes.axline((float(decoded[0, column].nan_to_num()),) * 2, slope=1, color="grey", linewidth=0.7)
    figure.supxlabel("real (across) and reconstructed (up)", fontsize=9)
    return Picture(figure=figure)


def maps(x: Tensor, names: list[Hashable] | None) -> Picture:
    """Each column's mean over the latent plane."""
    figure, panels = _panels(x.flatten(0, 1), names)
    for column, axes in panels:
        figure.colorbar(axes.imshow(x[..., column].numpy()), ax=axes).ax.tick_params(labelsize=7)
        axes.set_axis_off()
    return Picture(figure=figure)


def profiles(x: Tensor) -> Picture:
    """Each row as a line over its columns, from dark to light."""
    from matplotlib import colormaps

    figure = _figure(6, 3.8)
    axes = figure.add_axes((0.13, 0.13, 0.84, 0.83), xlabel="column")
    axes.set_prop_cycle(color=colormaps["viridis"](np.linspace(0, 0.9, len(x))))
    axes.plot(x.T.numpy(), ".-" if x.shape[1] < 50 else "-", linewidth=0.8)
    return Picture(figure=figure)


def traces(x: Tensor, latents: list[int], names: list[Hashable] | None) -> Picture:
    """Each column's mean, with a line for each latent that is varied. `x` has the shape (latents, steps, columns)."""
    figure, panels = _panels(x.flatten(0, 1), names)
    for column, axes in panels:
        axes.plot(x[:10, :, column].T.numpy(), linewidth=1)
        axes.set_xticks([0, x.shape[1] - 1], ["low", "high"])
    figure.legend([f"z{k}" for k in latents[:10]], loc="lower center", ncols=5, frameon=False, fontsize=8)
    return Picture(figure=figure)


def spreads(figures: dict[str, dict[str, list[float]]]) -> Picture:
    """A panel for each figure, in which each variant has a row of dots."""
    names = list(next(iter(figures.values())))
    figure = _figure(10, 1 + 0.4 * len(names))
    figure.set_layout_engine("constrained")
    for axes, (title, runs) in zip(figure.subplots(1, len(figures), sharey=True), figures.items(), strict=True):
        for place, values in enumerate(runs.values()):
            axes.plot(values, [place] * len(values), "o", color="C0", alpha=0.6)
        axes.set(xlabel=title, ylim=(len(names) - 0.5, -0.5))
        axes.set_yticks(range(len(names)), names, parse_math=False)
        axes.grid(axis="y", alpha=0.3)
    return Picture(figure=figure)


@cpu_by_default
def latent(vae: Model, data: Any, labels: Any = None) -> Picture:
    """The embedded data, coloured by label, over the prior.

    With one or two latents the prior is shown by its density. With more, the data and draws from the prior
    are projected on the two directions in which the data varies most.

    Args:
        vae: The model.
        data: The rows, of which up to 5,000 are shown.
        labels: One label or number for each row. By default the `y` of a pair or of a dataset.
    """
    z, labels = embedded(vae, data, labels, POINTS, short=True)
    figure = _figure(6.4, 5.2)
    axes = figure.add_axes((0.1, 0.1, 0.7, 0.86))
    tracer, anchor = Tracer(vae), first_tensor(vae)
    with running(vae), seeded(0, anchor.device):
        count = max(16, min(2000, 2**21 // tracer.structure.size))
        draws = shortened(vae, verbs.prior_draws(vae, count, vae.schema.typical_y(count)))
        flat = all(site.geometry == "convex" for site in tracer.structure.latents.values())
        if tracer.structure.size > 2 or not (flat and tracer.structure.has_density):
            z, draws = (F.pad(points, (0, max(0, 2 - points.shape[1]))) for points in (z, draws))
            center = z.mean(0)
            directions = torch.linalg.eigh((z - center).T @ (z - center)).eigenvectors[:, [-1, -2]]
            z, draws = (z - center) @ directions, (draws - center) @ directions
            axes.scatter(*draws.T, s=14, color="0.82", linewidths=0)
            axes.set(xlabel="first principal direction (grey: prior draws)", ylabel="second principal direction")
        else:
            low, high = torch.cat([z, draws]).quantile(z.new_tensor([0.002, 0.998]), 0)
            ticks = [torch.linspace(a - (b - a) / 10, b + (b - a) / 10, 200) for a, b in zip(low, high, strict=True)]
            points = torch.stack(torch.meshgrid(*ticks, indexing="xy"), -1).to(anchor)
            y = vae.schema.typical_y(1)
            lines = points.reshape(-1, 200, z.shape[1])
            density = (
                torch.cat([tracer.prior_density(line, y) for line in lines]).exp().cpu().reshape(points.shape[:-1])
            )
            if z.shape[1] == 1:
                axes.fill_between(ticks[0], density, color="0.85")
                axes.set(xlabel="z", ylabel="prior density; the data is scattered beneath it")
                z = torch.cat([z, -0.2 * density.max() * torch.rand_like(z)], 1)
            else:
                axes.contourf(*ticks, density.sqrt(), 12, cmap="Greys", alpha=0.55)
                axes.set(xlabel="z₁ (grey: prior density)", ylabel="z₂")
                axes.set(xlim=ticks[0][[0, -1]].tolist(), ylim=ticks[1][[0, -1]].tolist())
    _scatter(figure, axes, z, labels)
    return Picture(figure=figure)


def _scatter(figure: Any, axes: Any, z: Tensor, labels: np.ndarray | None) -> None:
    from matplotlib import colormaps
    from matplotlib.lines import Line2D

    style = {"s": 5 if len(z) > 1000 else 14, "linewidths": 0}
    if labels is None:
        axes.scatter(*z.T, **style)
        return
    numeric = labels.dtype.kind in "biuf"
    names, codes = np.unique(labels if numeric else labels.astype(str), return_inverse=True)
    if len(names) > 20 and numeric:
        figure.colorbar(axes.scatter(*z.T, c=labels, **style), cax=figure.add_axes((0.83, 0.1, 0.03, 0.86)))
        return
    colours = colormaps["tab10" if len(names) <= 10 else "tab20"](np.arange(len(names)) % 20)
    axes.scatter(*z.T, c=colours[codes], **style)
    if len(names) <= 20:
        handles = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in colours]
        texts = [str(name).replace("$", r"\$") for name in names]
        legend = axes.legend(handles, ["."] * len(names), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for entry, text in zip(legend.get_texts(), texts, strict=True):  # matplotlib hides labels that start with _
            entry.set_text(text)


def embedded(vae: Model, data: Any, labels: Any, most: int, *, short: bool = False) -> tuple[Tensor, np.ndarray | None]:
    """The embeddings and labels of up to `most` rows, evenly spread over the data."""
    tracer = Tracer(vae)
    rows = tracer.open(data, scored=False)
    positions = rows.spread(most)
    shown = rows.subset(positions)
    z = passes.per_row(tracer, shown, tracer.embed_briefly if short else tracer.embed_evenly)
    if labels is None:
        return z, shown.labels()
    labels = as_numpy(labels)
    if labels.shape != (len(rows),):
        raise ValueError(f"labels has shape {labels.shape}, but must have one entry for each of {len(rows)} rows")
    return z, labels[positions.numpy()]
