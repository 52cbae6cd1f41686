"""Lines through given corners, one for each column, in operations that ONNX has too."""

import torch
from torch import Tensor


def search(rising: Tensor, points: Tensor) -> Tensor:
    """For each row of `points`, how many of that row of `rising` lie below each."""
    if torch.jit.is_tracing():  # ONNX has no search
        return (rising[:, None] < points[..., None]).sum(-1)
    return torch.searchsorted(rising, points.contiguous())


def follow(x: Tensor, across: Tensor, up: Tensor) -> Tensor:
    """Each column of `x` along its own line. The lines' corners are padded with infinity."""
    points = x.reshape(-1, x.shape[-1]).T.contiguous()
    last = across.isfinite().sum(1, keepdim=True) - 1
    right = torch.minimum(search(across, points), last).clamp(min=1)
    left = right - 1
    x0, y0 = across.gather(1, left), up.gather(1, left)
    return (y0 + (points - x0) / (across.gather(1, right) - x0) * (up.gather(1, right) - y0)).T.reshape(x.shape)
