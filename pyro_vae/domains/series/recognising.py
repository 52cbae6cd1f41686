"""Telling series from other data, where the user has not said which it is."""

from numbers import Real
from typing import Any

from . import holding


def looks_like_series(data: Any, arguments: dict[str, Any]) -> bool:
    """Whether it can be nothing else: rows of numbers that differ in length alone, or far too narrow for images."""
    if arguments.keys() & {"shape", "decoder"}:
        return False
    if not isinstance(data, (list, tuple)) or not data:
        shape = getattr(data, "shape", ())
        return len(shape) == 3 and _is_narrow(*shape[1:])
    if holding.is_frame(data[0]):
        return True
    if not all(isinstance(row, (list, tuple)) or getattr(row, "ndim", 0) in (1, 2) for row in data):
        return False
    first = next((row for row in data if len(row)), [""])
    step = first[0].tolist() if hasattr(first[0], "tolist") else first[0]
    is_flat, lengths = isinstance(step, Real), {len(row) for row in data}
    if not (is_flat or (isinstance(step, (list, tuple)) and step and isinstance(step[0], Real))):
        return False
    if len(lengths) == 1:
        return not is_flat and _is_narrow(len(first), len(step))
    if is_flat and hasattr(first, "dtype") and isinstance(step, int):
        raise ValueError("rows of whole numbers may be amounts or codes: pass domain='series' or domain='tokens'")
    if is_flat:
        return hasattr(first, "dtype") or any(isinstance(value, float) for row in data for value in row)
    same_width = len({len(row[0]) for row in data if len(row)}) == 1
    return same_width and not (len(step) >= 16 and str(getattr(first, "dtype", "")).endswith("uint8"))


def _is_narrow(steps: int, channels: int) -> bool:
    return channels < 16 and steps >= max(12, 3 * channels)
