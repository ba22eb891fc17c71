"""Rounds tensors to 8 bits, where that loses little.

Each choice is measured on the tensor at hand. So it needs no calibration, sees any LoRA, and does not
depend on what ran before.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# The rounding error's deviation over the mean magnitude. Outliers raise it; a bell curve gives 0.014.
MAX_ERROR = 0.03
_SAMPLED_ROWS = 32
_BLOCK = 1 << 18
_MIN_WIDTH = 32
_MIN_ROWS = 64


@dataclass(frozen=True)
class Rounded:
    values: Tensor | None  # None where too much would be lost.
    scale: Tensor


def is_worthwhile(weight: Tensor, rows: int) -> bool:
    """First and last layers, time embeddings and modulations are cheap, and the most sensitive."""
    return min(weight.shape[:2]) >= _MIN_WIDTH and rows >= _MIN_ROWS


def round_rows(matrix: Tensor) -> Rounded:
    """Signed, with a scale for each row."""
    rows = matrix.flatten(1).float()
    magnitudes = rows.abs()
    scale = (magnitudes.amax(1) / 127).clamp_(min=1e-30)
    if not scale.mean() <= MAX_ERROR * math.sqrt(12) * magnitudes.mean():
        return Rounded(None, scale)
    return Rounded(torch.div(rows, scale[:, None], out=magnitudes).round_().to(torch.int8).view(matrix.shape), scale)


def round_whole(x: Tensor) -> tuple[Tensor, float, int] | None:
    """Unsigned, with one scale and the value that stands for zero. `x` is contiguous."""
    low, high = map(float, torch.aminmax(x))
    scale = (max(high, 0) - min(low, 0)) / 254
    rows = x.view(-1, x.shape[-1])
    typical = float(rows[:: len(rows) // _SAMPLED_ROWS | 1].abs().mean())
    if not 1e-30 < scale <= MAX_ERROR * math.sqrt(12) * typical < math.inf:
        return None
    zero = math.ceil(-min(low, 0) / scale)
    result, offset = torch.empty_like(x, dtype=torch.uint8), x.new_tensor(zero + 0.5)
    for source, target in zip(x.view(-1).split(_BLOCK), result.view(-1).split(_BLOCK), strict=True):
        target.copy_(torch.add(offset, source, alpha=1 / scale).int())  # By way of int32 it is vectorised.
    return result, scale, zero
