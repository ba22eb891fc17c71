"""Nearest upsampling, whose result is the largest tensor of a VAE."""

from __future__ import annotations

import torch
from torch import Tensor

from ..opaque import opaque
from . import memory


@opaque
def nearest(x: Tensor, size: list[int] | None, factors: list[float] | None) -> Tensor:
    batch, channels, height, width = x.shape
    doubles = list(size or factors or ()) == ([2 * height, 2 * width] if size else [2, 2])
    if not doubles or x.is_contiguous() or not x.is_contiguous(memory_format=torch.channels_last):
        return torch.ops.aten.upsample_nearest2d.vec(x, size, factors)
    result = memory.empty((batch, height, 2, width, 2, channels), x)
    result.copy_(x.permute(0, 2, 3, 1)[:, :, None, :, None])
    return result.view(batch, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)
