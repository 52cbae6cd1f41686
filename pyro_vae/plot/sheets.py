"""Sheets of images. Rows that are not images are drawn as charts instead."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import Batch, Ragged, open_rows
from ..data.containers import as_array, take
from ..distributions import from_normal
from ..inference import verbs
from ..inference.estimates import ACTIVE, activity
from ..inference.noise import with_other_outlines
from ..inference.tracer import Tracer
from ..limits import integer
from ..model import Model
from ..runtime import cpu_by_default, first_tensor, on_its_device, running, seeded
from . import charts
from .picture import Picture

Limits = tuple[float, float] | None
MAX_TILES = 10_000


def is_image(shape: tuple[int, ...]) -> bool:
    """Whether rows of this shape are `(height, width)` or `(channels, height, width)`."""
    return len(shape) in (2, 3)


def limits(x: Tensor) -> tuple[float, float]:
    """The values shown as black and white: 0 and 1, or 0 and 255, if they suit the images, else their extremes."""
    low, high = (float(extreme) for extreme in x.nan_to_num(float(x.nanmean().nan_to_num())).aminmax())
    return (0.0, 1.0) if low >= 0 and high <= 1 else (0.0, 255.0) if low >= 0 and 127 < high <= 255 else (low, high)


@cpu_by_default
def grid(images: Any, columns: int | None = None, *, limits: Limits = None) -> Picture:
    """A sheet of images, such as `vae.generate(64)`. Flat rows are drawn as lines over their columns.

    Args:
        images: Images, channels first or last. Three channels are colour, and any other number are averaged.
        columns: The images in a row of the sheet. By default the sheet is square.
        limits: The values shown as black and white.
    """
    x = as_array(images)
    count = integer("the number of images", x.shape[0], 1, MAX_TILES)
    x = take(x).cpu()
    if not is_image(x.shape[1:]):
        return charts.profiles(x.reshape(count, -1))
    if x.ndim == 4 and x.shape[3] in (1, 3, 4) and x.shape[1] > 4:
        x = x.movedim(3, 1)
    return _sheet(x, math.ceil(math.sqrt(count)) if columns is None else integer("columns", columns), limits)


def pictures(vae: Model, x: Tensor) -> Tensor:
    """The model's rows as images, for one whose schema `has_pictures`."""
    found = vae.schema.domain.pictures(x.cpu())
    assert found is not None
    return found


def _sheet(x: Tensor, columns: int, span: Limits) -> Picture:
    from PIL import Image

    low, high = span or limits(x)
    x = x.reshape(len(x), -1, *x.shape[-2:])
    x = ((x if x.shape[1] == 3 else x.mean(1, keepdim=True)) - low) / (high - low or 1)
    tiles = x.nan_to_num(0.5).clamp(0, 1).mul(255).round().byte()
    tiles = F.pad(tiles, (1, 1, 1, 1, 0, 0, 0, -len(x) % columns), value=64)
    sheet = tiles.unflatten(0, (-1, columns)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    image = Image.fromarray(sheet.squeeze(2).numpy())
    zoom = max(1, 512 // max(image.size))
    return Picture(image.resize((zoom * image.width, zoom * image.height), Image.Resampling.NEAREST))


@cpu_by_default
def examples(vae: Model, data: Any, n: int = 16) -> Picture:
    """The first `n` rows of any data that the model reads, such as its own samples, as suits their kind."""
    x = open_rows(data, replace(vae.schema, classes=0, context=0, missing=True)).head(integer("n", n, 1, MAX_TILES)).x
    if vae.schema.ragged:
        return charts.strips(vae, list(x))
    return grid(pictures(vae, x) if vae.schema.has_pictures else x.flatten(1))


@cpu_by_default
def reconstructions(vae: Model, data: Any, n: int = 16, *, sample: bool = False) -> Picture:
    """The first `n` examples, each above its reconstruction, which with `sample` is from a posterior draw."""
    batch = Tracer(vae).open(data, scored=False).head(integer("n", n, 1, MAX_TILES))
    x, decoded = batch.x.cpu(), verbs.reconstruct(vae, batch, sample)
    if vae.schema.ragged:
        return charts.strips(vae, list(x), beside=decoded)
    if not vae.schema.has_pictures:
        return charts.agreement(x.flatten(1), decoded.flatten(1), vae.schema.columns)
    x, decoded, columns = pictures(vae, x), pictures(vae, decoded), min(16, len(x))
    padding = x.new_full((-len(x) % columns, *x.shape[1:]), math.nan)
    pairs = torch.stack([torch.cat([half, padding]).unflatten(0, (-1, columns)) for half in (x, decoded)], 1)
    return _sheet(pairs.flatten(0, 2), columns, limits(x))


@cpu_by_default
def interpolation(vae: Model, a: Any, b: Any, steps: int = 10) -> Picture:
    """The decoded points between two examples."""
    x = verbs.interpolate(vae, a, b, steps)
    if vae.schema.ragged:
        return charts.strips(vae, x, 5)
    return _sheet(pictures(vae, x), steps, None) if vae.schema.has_pictures else charts.profiles(x.flatten(1))


@cpu_by_default
def traversal(vae: Model, example: Any, steps: int = 9) -> Picture:
    """One example, decoded with each active latent varied in turn over the quantiles of its prior.

    A sheet has a row for each latent, the most active first. Rows that are not images get a chart of the first ten.
    If the latents have an outline, only that is varied, and the grid follows it.
    """
    tracer, steps, device = Tracer(vae), integer("steps", steps, 2, 100), first_tensor(vae).device
    batch = verbs.one_example(tracer, "example", example)
    y = batch.y
    with running(vae), seeded(0, device):
        drawn = verbs.decode(vae, 256, y, sample=True)
        drawn = Ragged.of(drawn).padded() if vae.schema.ragged else drawn
        some = vae.schema.usual(Batch(drawn, None if y is None else y.expand(256, *y.shape[1:])))
        size = vae.latent if vae.config.stepwise else tracer.structure.size  # a latent of each step moves in all
        shares = activity(tracer, some).reshape(-1, size).mean(0)
        draws, z = verbs.prior_draws(vae, 1000, y).reshape(-1, size), tracer.embed_evenly(batch).cpu()
    if vae.config.outline:
        shares[: -vae.config.outline] = 0
    most = min(6, charts.STRIPS // steps) if vae.schema.ragged else MAX_TILES // steps
    latents = shares.argsort(descending=True)[: min(int((shares > ACTIVE).sum()), most)].tolist()
    if not latents:
        raise ValueError("no latent is active, so there is nothing to vary: the model ignores z, or is not trained")
    start, z = z, z.repeat(len(latents), steps, 1)
    for row, latent in enumerate(latents):
        own, values = z[row, :, latent::size], draws[: 2**20, latent].quantile(torch.linspace(0.02, 0.98, steps).to(z))
        own += values[:, None] - own.mean(1, keepdim=True)
    z = z.flatten(0, 1)
    if vae.config.outline:
        with running(vae), on_its_device(vae):
            z = with_other_outlines(vae, start.to(device), z.to(device), y)
    x = verbs.decode(vae, z, y)
    if vae.schema.ragged:
        return charts.strips(vae, x, steps)
    if not vae.schema.has_pictures:
        return charts.traces(x.reshape(len(latents), steps, -1), latents, vae.schema.columns)
    return _sheet(pictures(vae, x), steps, None)


@cpu_by_default
def manifold(vae: Model, size: int = 20, *, y: Any = None, limits: Limits = None) -> Picture:
    """The decoder over a `size` by `size` grid of two latents: the first to the right, the second upwards.

    The grid is even in the prior's probability: normal quantiles, pushed through the flow if the prior is
    one, and for any other prior the quantiles of its two marginals. For series and tokens its size is at most 6.
    """
    if (latent := Tracer(vae).structure.size) != 2:
        raise ValueError(f"manifold needs latent=2, not {latent}: plot.latent shows any number")
    size = integer("size", size, 1, math.isqrt(MAX_TILES))
    size = min(size, 6) if vae.schema.ragged else size
    y = verbs.chosen_y(vae, y, size * size)
    x = verbs.decode(vae, plane(vae, size, None if y is None else y[:1]), y)
    if vae.schema.ragged:
        return charts.strips(vae, x, size)
    if not vae.schema.has_pictures:
        return charts.maps(x.reshape(size, size, -1), vae.schema.columns)
    return _sheet(pictures(vae, x), size, limits)


def plane(vae: Model, size: int, y: Tensor | None = None) -> Tensor:
    """The latents of `manifold` under one `y`, row by row from the top."""
    anchor = first_tensor(vae)
    levels = (torch.arange(size, dtype=anchor.dtype) + 0.5) / size  # on the CPU: MPS has no `ndtri`
    with running(vae), seeded(0, anchor.device):
        site, *others = Tracer(vae).prior_sites(1, y).values()
        push = None if others or site["fn"].event_shape != (2,) else from_normal(site["fn"])
        if push:
            axes = torch.special.ndtri(levels).expand(2, -1)
        else:
            draws = verbs.prior_draws(vae, 20_000, y)
            axes = draws.quantile(levels, 0).T
        z = torch.cartesian_prod(axes[1].flip(0), axes[0]).flip(1).to(anchor)
        return push(z) if push else z
