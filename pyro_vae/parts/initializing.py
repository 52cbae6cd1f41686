"""Setting a part's scales and starting values from training rows, and checking later rows against them."""

from contextlib import nullcontext
from functools import partial

import torch
import zuko
from torch import Tensor, nn

from ..data import Batch, Schema
from ..runtime import first_tensor, is_ours, on_its_device, signature
from .contract import cast
from .network import ContextPart
from .past import TRAINED, TRIAL, past_of, trained_by_pyro
from .scaling import Scaler


def due(parts: dict[str, nn.Module], rows: int, sample: Batch, schema: Schema) -> list[str]:
    """The parts that a fit on this many rows initialises: those that are new, or have only been tried on a handful.

    Weights that stock SVI has trained suit the scales that they had, so those stay, unless no row ever set them and
    these rows do not fit them.
    """
    young = {kind: part for kind, part in parts.items() if past_of(part).rows <= min(TRIAL, rows // 2)}
    if any(
        not past_of(part).rows and trained_by_pyro(part) and _misfit(part, sample, schema) for part in young.values()
    ):
        return list(young)
    return [kind for kind, part in young.items() if not trained_by_pyro(part)]


@torch.no_grad()
def initialize(part: nn.Module, sample: Batch, dtype: torch.dtype) -> None:
    """Show training rows to a part that has `initialize`, and their contexts if it names `y`."""
    hook = getattr(part, "initialize", None)
    # Zuko's mixture has a method of this name too, but it expects latents.
    if callable(hook) and not isinstance(part, zuko.mixtures.GMM):
        if sample.y is not None and "y" in signature(hook).parameters:
            hook = partial(hook, y=cast(part, sample.y, dtype))
        with nullcontext() if isinstance(part, ContextPart) or is_ours(part) else on_its_device(part):
            hook(cast(part, sample.x, dtype))
    past_of(part).rows = len(sample.x)


@torch.no_grad()
def widen(part: nn.Module, sample: Batch) -> None:
    """Show the rows of a later fit to a part that has `widen`, unless some of it is frozen."""
    if callable(hook := getattr(part, "widen", None)) and all(weight.requires_grad for weight in part.parameters()):
        hook(cast(part, sample.x, first_tensor(part).dtype).to(first_tensor(part).device))


def check_scales(part: nn.Module, sample: Batch, schema: Schema, *, same_x: bool) -> None:
    """Raise an error if the part's scales were set from data too unlike these rows.

    With `same_x`, an earlier fit has had this x, so an outlier in today's sample of it proves nothing.
    """
    if what := _misfit(part, sample, schema, same_x):
        raise ValueError(
            f"{what} lies far outside the scales that this model has from its earlier data. Pass it in the same "
            "units, or call vae.initialize(data) to set the scales anew, or start a new model"
        )


def _misfit(part: nn.Module, sample: Batch, schema: Schema, same_x: bool = False) -> str | None:
    """What to call the first thing in these rows that the part's scales do not suit."""
    misfits = getattr(part, "misfits", None)
    if not same_x and misfits and (columns := misfits(sample.x)):
        return schema.name(columns[0]) if len(schema.shape) == 1 else f"channel {columns[0]}"
    scaler = part.context if isinstance(part, ContextPart) and schema.context and not schema.classes else None
    if scaler is None or sample.y is None:
        return None
    return "the context y" if scaler.misfits(sample.y[:, : len(scaler.center)]) else None


def check_units(encoder: nn.Module, x: Tensor) -> None:
    """Raise an error for rows with channels, such as images, that are not in the units that set the encoder's scales.

    Real values have no support that would tell. In flat rows such values may be the very outliers that are sought.
    """
    scaler = getattr(encoder, "scaler", None)
    if x.ndim > 2 and isinstance(scaler, Scaler) and 0 < past_of(encoder).rows < TRAINED and scaler.in_other_units(x):
        low, high = x.nan_to_num(float(x.nanmean())).aminmax()
        raise ValueError(
            f"these rows run from {low:.3g} to {high:.3g}, but those in training lay around {scaler.center.mean():.3g} "
            f"with a spread of {scaler.scale.mean():.3g}: pass them in the same units"
        )
