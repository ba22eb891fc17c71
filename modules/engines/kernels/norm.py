"""Group norm for channels-last images.

torch's own CPU kernel for that layout subtracts two large sums, and is off by up to 2e-3 on a large
image whose mean is far from zero. This one centres first.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ..opaque import opaque
from . import memory
from .onednn import SCRATCH_ELEMENTS


@opaque
def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if x.is_contiguous() or x.ndim != 4 or x.dtype != torch.float32:
        return functional.group_norm(x.contiguous(), groups, weight, bias, eps)
    batch, channels, height, width = x.shape
    pixels = x.permute(0, 2, 3, 1).reshape(batch, height * width, channels)

    def group_mean(sums: Tensor) -> Tensor:
        means = sums.view(batch, 1, groups, -1).mean(3) / (height * width)
        return means.repeat_interleave(channels // groups, 2)

    centred = torch.sub(pixels, group_mean(pixels.sum(1)), out=memory.empty(pixels.shape, x))
    blocks = centred.split(max(1, SCRATCH_ELEMENTS // 4 // (batch * channels)), 1)
    scale = torch.rsqrt(group_mean(torch.stack([(block * block).sum(1) for block in blocks]).sum(0)) + eps)
    if weight is not None:
        scale *= weight
    result = centred.mul_(scale) if bias is None else torch.addcmul(bias, centred, scale, out=centred)
    return result.view(batch, height, width, channels).permute(0, 3, 1, 2)
