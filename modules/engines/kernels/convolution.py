"""Channels-last convolution, by the method that suits the sizes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ...graph.ops import conv2d_size
from . import lossy, memory, rounding, upsample, winograd
from .derived import derived, derived_or_fresh
from .linear import linear
from .onednn import SCRATCH_ELEMENTS, convolve, pack_filters, product
from .strips import strips

_MAX_PACKED_BYTES = 16 << 20
_MIN_UNFOLDED_PIXELS = 256
_MIN_FOLDED_SIDE = 8  # Below it, the extra row and column and the larger weight cost what folding saves.


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    residual: Tensor | None,
    *,
    precision: str = "exact",
) -> Tensor:
    """The helpers work on [batch, height, width, channels], which is the channels-last layout made plain."""
    image = x.permute(0, 2, 3, 1)
    added = None if residual is None else residual.permute(0, 2, 3, 1)
    geometry = (tuple(weight.shape[2:]), stride, padding)
    if geometry == ((1, 1), [1, 1], [0, 0]):
        return linear(image, weight, bias, "none", added, precision=precision).permute(0, 3, 1, 2)
    suits_winograd = geometry == ((3, 3), [1, 1], [1, 1]) and winograd.pays(image, weight)
    if precision != "exact" and rounding.is_worthwhile(weight, image.shape[:3].numel()):
        result = lossy.conv2d(image, weight, bias, (tuple(stride), tuple(padding)), precision)
    elif suits_winograd and (transformed := derived(weight, winograd.transform)) is not None:
        result = winograd.convolve(image, transformed, bias)
    elif weight.nbytes > _MAX_PACKED_BYTES and x.numel():
        result = _unfolded(x, weight, bias, stride, padding)
    else:
        result = _direct(x, weight, bias, stride, padding)
    return (result if added is None else result.add_(added)).permute(0, 3, 1, 2)


def _direct(x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]) -> Tensor:
    x = x.contiguous(memory_format=torch.channels_last)
    packed = derived(weight, pack_filters, tuple(stride), tuple(padding)) if x.numel() else None
    if packed is None:
        result = functional.conv2d(x, weight, bias, stride, padding)
    else:
        result = convolve(x, packed, bias, stride, padding)
    return result.permute(0, 2, 3, 1).contiguous()


def _unfolded(x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]) -> Tensor:
    """For a large weight: rearrange the image instead, and multiply with the weight as it lies."""
    height, width = conv2d_size(x, weight, stride, padding)
    result = x.new_empty((len(x), height, width, len(weight)))
    matrix = weight.flatten(1)
    padded = functional.pad(x.contiguous(), (padding[1], padding[1], padding[0], padding[0]))
    windows = padded.unfold(2, weight.shape[2], stride[0]).unfold(3, weight.shape[3], stride[1])
    pixels = max(_MIN_UNFOLDED_PIXELS, SCRATCH_ELEMENTS // matrix.shape[1])
    for images, rows in strips(len(x), height, width, pixels):
        columns = windows[images, :, rows].permute(1, 4, 5, 0, 2, 3).reshape(matrix.shape[1], -1).contiguous()
        target = result[images, rows]
        target.copy_(product(matrix, columns.t()).t().view(target.shape))
    return result if bias is None else result.add_(bias)


def enlarged_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, height: int, width: int, *, precision: str = "exact"
) -> Tensor:
    """A doubling is folded into the weight, for 2.25 times less arithmetic, unless Winograd saves more."""
    batch, channels, rows, columns = x.shape
    enlarged_shape = x.new_empty((batch, height, width, channels), device="meta")
    is_worthwhile = (height, width) == (2 * rows, 2 * columns) and min(rows, columns) >= _MIN_FOLDED_SIDE
    if not is_worthwhile or (precision == "exact" and winograd.pays(enlarged_shape, weight)):
        return conv2d(
            upsample.nearest(x, [height, width], None), weight, bias, [1, 1], [1, 1], None, precision=precision
        )
    folded, offsets = derived_or_fresh(weight, _fold), None if bias is None else bias.repeat(4)
    phases = conv2d(x, folded, offsets, [1, 1], [1, 1], None, precision=precision).permute(0, 2, 3, 1).chunk(4, 3)
    result = memory.empty((batch, rows, 2, columns, 2, len(weight)), x)
    for index, phase in enumerate(phases):
        down, across = divmod(index, 2)
        result[:, :, down, :, across] = phase[:, down : down + rows, across : across + columns]
    return result.view(batch, height, width, len(weight)).permute(0, 3, 1, 2)


def _fold(weight: Tensor) -> Tensor:
    """A 2x2 filter for each of the four pixels that one pixel becomes. Taps that meet the same source add up."""

    def both(taps: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        first, middle, last = taps.unbind(axis)
        return torch.stack([first, middle + last], axis), torch.stack([first + middle, last], axis)

    filters = torch.cat([quarter for half in both(weight, 2) for quarter in both(half, 3)])
    return torch.nn.Parameter(filters, requires_grad=False)  # So that its own derived forms are kept.
