"""Setting a part's scales and starting values from training rows, and the record of whether that was done."""

import inspect
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import zuko
from torch import Tensor, nn

from ..data import Batch, Schema
from ..registry import BuiltIn
from ..runtime import on_its_device
from .contract import cast
from .network import ContextPart
from .scaling import Scaler

TRIAL = 32  #: a fit on no more rows than this may be only a trial
TRAINED = 10**9  #: stands for the rows of a part whose weights came from elsewhere, and suit whatever scales it has
_ROWS = "_initialized_from_rows"


def rows_seen(part: nn.Module) -> int:
    """How many rows the part was initialised from, or 0 if it is new."""
    return vars(part).get(_ROWS, 0)


def set_rows_seen(part: nn.Module, rows: int) -> None:
    vars(adopt(part))[_ROWS] = rows


def adopt(part: nn.Module) -> nn.Module:
    """Start the part's record, unless it comes from another VAE, and let the record travel with its state dict."""
    if _ROWS not in vars(part):
        vars(part)[_ROWS] = 0
        part.register_state_dict_post_hook(_save_record)
        part.register_load_state_dict_pre_hook(_load_record)
    return part


def _save_record(part: nn.Module, state: dict, prefix: str, metadata: dict) -> None:
    metadata[_ROWS] = rows_seen(part)


def _load_record(part: nn.Module, state: dict, prefix: str, metadata: dict, *_: Any) -> None:
    if any(name.startswith(prefix) for name in state):
        set_rows_seen(part, metadata.get(_ROWS, TRAINED))


def is_due(part: nn.Module, rows: int) -> bool:
    """Whether a fit on this many rows initialises the part: it is new, or has only been tried on a handful."""
    return rows_seen(part) <= min(TRIAL, rows // 2)


@torch.no_grad()
def initialize(part: nn.Module, sample: Batch, dtype: torch.dtype) -> None:
    """Show training rows to a part that has `initialize`, and their contexts if it names `y`."""
    hook = getattr(part, "initialize", None)
    # Zuko's mixture has a method of this name too, but it expects latents.
    if callable(hook) and not isinstance(part, zuko.mixtures.GMM):
        if sample.y is not None and "y" in inspect.signature(hook).parameters:
            hook = partial(hook, y=cast(part, sample.y, dtype))
        with nullcontext() if isinstance(part, BuiltIn) else on_its_device(part):
            hook(cast(part, sample.x, dtype))
    set_rows_seen(part, len(sample.x))


def check_scales(part: nn.Module, sample: Batch, schema: Schema, *, same_x: bool) -> None:
    """Raise an error if a built-in part's scales were set from data too unlike these rows.

    With `same_x`, an earlier fit has had this x, so an outlier in today's sample of it proves nothing.
    """
    if not isinstance(part, ContextPart):
        return
    if not same_x and (columns := part.misfits(sample.x)):
        what = schema.name(columns[0]) if len(schema.shape) == 1 else f"channel {columns[0]}"
    elif schema.context and part.context is not None and sample.y is not None and part.context.misfits(sample.y):
        what = "the context y"
    else:
        return
    raise ValueError(
        f"{what} lies far outside the scales that this model has from its earlier data. Pass it in the same units, "
        "or call vae.initialize(data) to set the scales anew, or start a new model"
    )


def check_units(encoder: nn.Module, x: Tensor) -> None:
    """Raise an error for rows with channels, such as images, that are not in the units that set the encoder's scales.

    Real values have no support that would tell. In flat rows such values may be the very outliers that are sought.
    """
    scaler = getattr(encoder, "scaler", None)
    if x.ndim > 2 and isinstance(scaler, Scaler) and 0 < rows_seen(encoder) < TRAINED and scaler.in_other_units(x):
        low, high = x.nan_to_num(float(x.nanmean())).aminmax()
        raise ValueError(
            f"these rows run from {low:.3g} to {high:.3g}, but those in training lay around {scaler.center.mean():.3g} "
            f"with a spread of {scaler.scale.mean():.3g}: pass them in the same units"
        )
