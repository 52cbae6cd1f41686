"""Series of readings, of equal or unequal length, or one long one that is cut into windows."""

import copy
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from ...data import Display, Domain, Ragged, Rows, register_domain
from ...data.items import as_given
from ...data.loaders import listed
from ...data.ragged import refuse_long_rows
from ...files import is_plain, unpack
from ...inference.tracer import Tracer
from ...limits import MAX_STEPS, integer
from ...parts.steps import takes_past
from ...registry import DECODERS, PRIORS, name_of
from ..tables.frames import library_of
from . import holding
from .channels import CONTINUOUS, KINDS, Readings, kind_of, positions_of
from .completion import Completion
from .recognising import looks_like_series
from .windows import Windows, regrouped

MAX_CHANNELS = 1024
WINDOWS = 4096  #: windows overlap in training, until there are so many


@register_domain("series")
@dataclass(frozen=True, repr=False)
class SeriesDomain(Domain):
    """Rows with the axes `(steps, channels)`.

    Attributes:
        kinds: Each channel's: `real`, `integer`, `binary` or `count`.
        never_negative: For each channel, whether its values stop at zero.
        channels: Their names, if the data came in frames.
        window: The steps in each of the rows that a series is cut into, or None if each series is one row.
        container: What new rows come in: `array`, `list`, or the library of the frames.
        flat: Whether the data had no axis of channels.
    """

    kinds: tuple[str, ...]
    never_negative: tuple[bool, ...]
    channels: tuple[Hashable, ...] | None
    window: int | None
    container: str
    flat: bool

    ragged = True

    @classmethod
    def detect(  # type: ignore[override]
        cls,
        data: Any,
        arguments: dict[str, Any],
        named: bool,
        window: int | None = None,
        types: Mapping[Hashable, str] | None = None,
    ) -> Self | None:
        asked = takes_past(PRIORS.source(arguments.get("prior"))) or name_of(arguments.get("decoder")) == "series"
        if not (named or asked or window is not None or looks_like_series(data, arguments)):
            return None
        data = as_given(listed(data))[0]
        wanted = {str(name): kind for name, kind in (types or {}).items()}
        if odd := [kind for kind in wanted.values() if kind not in (*KINDS, "ignore")]:
            raise ValueError(f"for series, each of types must be one of {', '.join(KINDS)} or ignore, not {odd[0]!r}")
        first, names = data[0] if isinstance(data, (list, tuple)) and data else data, None
        if holding.is_frame(first):
            names = holding.channel_names(first, {name for name, kind in wanted.items() if kind == "ignore"})
        held = holding.take_apart(data, names, flat_rows=window is None)
        if held.is_single and window is None:
            raise ValueError(
                "the data is one series: pass window, the number of steps in each of the rows that it is to be cut "
                "into. For a frame whose rows are series already, pass its to_numpy()"
            )
        if window is not None and integer("window", window, 2, MAX_STEPS) > held.series.shape[1]:
            raise ValueError(f"window is {window}, but no series has more than {held.series.shape[1]} steps")
        integer("the number of channels, which are the last axis,", held.series.shape[2], 1, MAX_CHANNELS)
        labels = [str(name) for name in names or range(held.series.shape[2])]
        if unknown := [
            name for name, kind in wanted.items() if name not in labels and not (names and kind == "ignore")
        ]:
            raise ValueError(f"types names {unknown}, but the channels are {labels}")
        kinds, never_negative = [], []
        for label, values in zip(labels, held.series.steps.T, strict=True):
            if not (known := values[~values.isnan()]).numel() or wanted.get(label) == "ignore":
                raise ValueError(f"channel {label} has no value to model: leave it out of the data")
            kinds.append(wanted.get(label) or kind_of(known))
            never_negative.append(bool(known.min() == 0 or (kinds[-1] == "integer" and known.min() > 0)))
        container = library_of(first) or ("array" if held.items is None or held.is_single else "list")
        channels = None if names is None else tuple(name if is_plain(name) else str(name) for name in names)
        flat = held.is_flat or (names is not None and not library_of(first))
        return cls(tuple(kinds), tuple(never_negative), channels, window, container, flat)

    def defaults(self, rows: Rows, arguments: dict[str, Any]) -> dict[str, Any]:  # type: ignore[override]
        if (decoder := name_of(arguments.get("decoder"))) != "series" and decoder in DECODERS.built_in:
            raise ValueError(
                f"the decoder {decoder!r} is not for series. Leave it out, and choose each channel's kind by types"
            )
        channels, prior = len(self.kinds), arguments.get("prior", "recurrent")
        chosen = {"prior": "recurrent", "missing": True}
        if not (takes_past(PRIORS.source(prior)) or isinstance(arguments.get("latent"), (tuple, list))):
            wide = {"width": 128, "blocks": 2}
            return chosen | {"decoder": ("series", wide), "net": ("steps", {"width": 96}), "latent": 32}
        if channels <= 48 and 2 * len(positions_of(self.kinds, CONTINUOUS)) > channels:
            width = 32 if channels <= 8 else 64 if channels <= 24 else 128
            sizes: dict[str, float] = {"width": width, "blocks": 1}
            prior = ("recurrent", {"width": width})
            return chosen | {"prior": prior, "decoder": ("series", sizes), "net": ("steps", sizes), "latent": channels}
        is_wide = channels > 16
        sizes = {"width": 128 if is_wide else 48, "blocks": 1, "dropout": 0.2}
        memory = {"levels": True} | ({"width": 128, "transforms": 4, "dropout": 0.4, "lags": 8} if is_wide else {})
        decoder = ("series", sizes | ({"dropout": 0.05} if is_wide else {}))
        parts = {"prior": ("recurrent", memory), "decoder": decoder, "net": ("steps", sizes)}
        return chosen | parts | {"latent": 10 if is_wide else channels}

    def offers(self) -> dict[str, Any]:
        return {"kinds": self.kinds, "never_negative": self.never_negative, "reader": partial(Readings, self.kinds)}

    def __repr__(self) -> str:
        cut = f", in windows of {self.window} steps" if self.window else ""
        groups = {kind: [self.display(k).name for k in positions_of(self.kinds, [kind])] for kind in KINDS}
        listing = {
            kind: ", ".join(map(str, names[:12])) + ", ..." * (len(names) > 12) for kind, names in groups.items()
        }
        return "\n".join([f"  series{cut}", *(f"  {kind + ':':<9}{names}" for kind, names in listing.items() if names)])

    # ---- Reading

    def _held(self, data: Any) -> holding.Held:
        held = holding.take_apart(data, self._names(), flat_rows=len(self.kinds) == 1)
        if held.series.shape[2] != len(self.kinds):
            raise ValueError(
                f"the series have {held.series.shape[2]} channels, but the model's have {len(self.kinds)}: their axes "
                "must be (steps, channels)"
            )
        return held

    def _names(self) -> list[Hashable] | None:
        return None if self.channels is None else list(self.channels)

    def read(self, data: Any) -> Ragged:
        series = self._held(data).series
        if self.window is None:
            refuse_long_rows(series.lengths, "pass window to from_data, which cuts series into rows")
            return series
        return Windows(series, self.window)

    def check(self, x: Tensor) -> None:
        for kind, most, values in (("binary", 1, "0 and 1"), ("count", torch.inf, "counts")):
            own = x[..., (positions := positions_of(self.kinds, [kind]))]
            if (outside := (own < 0) | (own > most)).any():
                name = self.display(positions[int(outside.nonzero()[0, -1])]).name
                raise ValueError(
                    f"{name} holds {own[outside][0]:g}, but the model takes only {values} there: give from_data "
                    "another kind for it in types"
                )

    def check_shape(self, shape: tuple[int, ...]) -> None:
        if shape[1:] != (len(self.kinds),):
            raise ValueError(f"shape is {shape}, but must be the usual number of steps and {len(self.kinds)} channels")

    def for_training(self, rows: Any) -> Rows:
        """Windows that begin at any step, but reach into none that was set aside. With a `y` each keeps to its own."""
        if not isinstance(windows := rows.x, Windows) or rows.y is not None or len(rows) >= WINDOWS:
            return rows
        moved = copy.copy(rows)
        moved.x = windows.overlapping(rows.index, WINDOWS)
        moved.index = torch.arange(moved.x.shape[0])
        return moved

    # ---- Results

    def impute(self, vae: Any, data: Any, samples: int, draws: int | None) -> list[Any] | None:
        if not vae.config.stepwise or vae.overrides_statement():
            return None
        schema = vae.schema
        if self.window and not schema.y_width:  # a gap may lie across the border of two windows
            schema = replace(schema, layout=replace(self, window=2**22))
        return Completion(vae, list(self.kinds), self.window, samples, draws)(Tracer(vae).open(data, schema=schema))

    def restore(self, x: Any, like: Any, *, only_holes: bool = False) -> Any:
        if like is not None:
            held = self._held(as_given(listed(like))[0])
            return held.give(regrouped(x, held.series.lengths.tolist()), self._names(), only_holes=only_holes)
        if self.channels is not None and self.container not in ("array", "list"):
            return [holding.new_frame(row, list(self.channels), self.container) for row in x]
        rows = [row.squeeze(1) if self.flat else row for row in x]
        return torch.stack(rows) if self.container == "array" and rows else rows

    def fill(self, x: Any, like: Any) -> Any:
        return self.restore(x, like, only_holes=True)

    def restore_cells(self, scores: Any, like: Any) -> Any:
        return self.restore(scores, like)

    def display(self, position: int) -> Display:
        return Display(name=f"channel {position}" if self.channels is None else str(self.channels[position]))

    def draw(self, axes: Any, x: Tensor, beside: Tensor | None) -> None:
        """Each channel has a lane of its own or, if there are many, a line of an image."""
        rows = torch.stack([x] if beside is None else [x, beside[: len(x)]]).double()
        known = rows.flatten(0, 1)
        low, high = known.nan_to_num(torch.inf).amin(0), known.nan_to_num(-torch.inf).amax(0)
        rows = (rows - low) / (high - low).clamp(min=1e-30)
        if len(self.kinds) > 12:
            axes.imshow(rows.flatten(0, 1).T, aspect="auto", origin="lower", cmap="Greys", interpolation="nearest")
            axes.axvline(len(x) - 0.5, color="C1", visible=beside is not None)
            return
        lanes = -torch.arange(len(self.kinds))
        for row, colour in zip(rows, ("C0", "C1"), strict=False):
            axes.plot((0.85 * row + lanes).numpy(), color=colour, linewidth=0.8)
        axes.set_yticks(lanes + 0.4, [self.display(k).name for k in range(len(lanes))], parse_math=False)

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        layout = cls(**{name: unpack(value, {}) for name, value in description.items()})
        if not set(layout.kinds) <= set(KINDS) or len(layout.never_negative) != len(layout.kinds):
            raise ValueError(f"no series has the channels {layout.kinds}")
        return layout
