"""oneDNN's linear layers and convolutions in 8 bits or bfloat16. Each takes the lowest that suits its tensors."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from . import onednn, rounding
from .derived import derived_or_fresh
from .hardware import cpu_has

_TYPICAL_ROWS = 1024
Geometry = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class _Packed:
    values: Tensor | None
    scale: Tensor
    zeros: Tensor


def linear(
    rows: Tensor, weight: Tensor, part: tuple[int, int], bias: Tensor | None, activation: str, precision: str
) -> Tensor:
    """With one of the weight's equal parts, given as (index, count). The result may be in bfloat16."""
    packed = derived_or_fresh(weight, _matrix_in_8_bits, *part) if precision == "8bit" else None
    if packed and packed.values is not None and (rounded := rounding.round_whole(rows.float())):
        name, algorithm = onednn.POST_OPERATORS[activation]
        operands = *rounded, packed.values, packed.scale, packed.zeros, onednn.dense(bias)
        return torch.ops.onednn.qlinear_pointwise.default(*operands, 1.0, 0, torch.float32, name, [], algorithm)
    dtype = _widest()
    matrix = derived_or_fresh(weight, _matrix, *part, dtype)
    return onednn.product(rows.to(dtype), matrix, None if bias is None else bias.to(dtype), activation)


def conv2d(image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, precision: str) -> Tensor:
    """`image` and the result are [batch, height, width, channels]. `geometry` is stride and padding."""
    image, (stride, padding) = image.contiguous(), geometry
    packed = derived_or_fresh(weight, _filters_in_8_bits, geometry) if precision == "8bit" else None
    if packed and packed.values is not None and (rounded := rounding.round_whole(image)):
        values, scale, zero = rounded
        operands = (
            values.permute(0, 3, 1, 2),
            scale,
            zero,
            packed.values,
            packed.scale,
            packed.zeros,
            onednn.dense(bias),
        )
        result = torch.ops.onednn.qconv_pointwise.default(
            *operands, stride, padding, [1, 1], 1, 1.0, 0, torch.float32, "none", [], ""
        )
    else:
        dtype = _widest()
        filters = derived_or_fresh(weight, _filters, geometry, dtype)
        offsets = None if bias is None else bias.to(dtype)
        result = onednn.convolve(image.to(dtype).permute(0, 3, 1, 2), filters, offsets, stride, padding)
    return result.permute(0, 2, 3, 1).contiguous().float()


def _widest() -> torch.dtype:
    return torch.bfloat16 if cpu_has("fast") else torch.float32


def _matrix(weight: Tensor, index: int, count: int, dtype: torch.dtype) -> Tensor:
    return onednn.pack(weight.flatten(1).chunk(count)[index].to(dtype))


def _filters(weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
    return onednn.pack_filters(weight.to(dtype), *geometry)


def _matrix_in_8_bits(weight: Tensor, index: int, count: int) -> _Packed:
    rounded = rounding.round_rows(weight.flatten(1).chunk(count)[index].contiguous())
    values = rounded.values
    packed = None if values is None else torch.ops.onednn.qlinear_prepack(values, [_TYPICAL_ROWS, values.shape[1]])
    return _Packed(packed, rounded.scale, torch.zeros_like(rounded.scale, dtype=torch.long))


def _filters_in_8_bits(weight: Tensor, geometry: Geometry) -> _Packed:
    rounded, packed = rounding.round_rows(weight.contiguous()), None
    if rounded.values is not None:
        typical = onednn.typical_image(weight)
        packed = torch.ops.onednn.qconv_prepack(rounded.values, rounded.scale, 1.0, 1, *geometry, [1, 1], 1, typical)
    return _Packed(packed, rounded.scale, torch.zeros_like(rounded.scale, dtype=torch.long))
