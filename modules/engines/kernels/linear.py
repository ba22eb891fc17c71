"""Linear layers and feed-forward blocks, with their activation and residual fused in."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from torch import Tensor

from . import lossy, memory, rounding
from .derived import derived
from .onednn import SCRATCH_ELEMENTS, pack, product, product_with

# Packing saves about a tenth. Larger weights stay as they are, since a copy would double the model's memory.
_MAX_PACKED_BYTES = 8 << 20
_MIN_PACKED_ROWS = 256
_MIN_BLOCK_ROWS = 1024

# Takes rows, bias, activation and residual. Without a residual, a lossy one may answer in bfloat16.
Layer = Callable[[Tensor, Tensor | None, str, Tensor | None], Tensor]


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    residual: Tensor | None,
    *,
    precision: str = "exact",
) -> Tensor:
    rows = _as_rows(x)
    (layer,), is_packed = _layers(weight, len(rows), precision)
    # A result too large for the heap is made in blocks, unless its weight would be rearranged for each.
    width = len(weight) if is_packed and len(rows) * len(weight) > 4 * SCRATCH_ELEMENTS else 0
    result = _by_blocks(lambda block, added: layer(block, bias, activation, added), rows, residual, width)
    return result.view(*x.shape[:-1], len(weight))


def feed_forward(
    x: Tensor,
    weight_in: Tensor,
    bias_in: Tensor | None,
    activation: str,
    gated: bool,
    weight_out: Tensor,
    bias_out: Tensor | None,
    residual: Tensor | None,
    *,
    precision: str = "exact",
) -> Tensor:
    rows = _as_rows(x)
    parts = 2 if gated else 1
    first, _ = _layers(weight_in, len(rows), precision, parts)
    biases = [None] * parts if bias_in is None else bias_in.chunk(parts)
    (last,), _ = _layers(weight_out, len(rows), precision)

    def both_layers(block: Tensor, added: Tensor | None) -> Tensor:
        hidden = first[-1](block, biases[-1], activation, None)
        if gated:
            hidden.mul_(first[0](block, biases[0], "none", None))
        return last(hidden, bias_out, "none", added)

    return _by_blocks(both_layers, rows, residual, weight_out.shape[1]).view(*x.shape[:-1], len(weight_out))


def _by_blocks(
    compute: Callable[[Tensor, Tensor | None], Tensor], rows: Tensor, residual: Tensor | None, scratch_width: int
) -> Tensor:
    """Each block of rows is small enough for `scratch_width` values a row to stay in cache."""
    added = None if residual is None else _as_rows(residual)
    count = scratch_width and len(rows) // max(_MIN_BLOCK_ROWS, SCRATCH_ELEMENTS // scratch_width)
    if count <= 1:
        return compute(rows, added).float()
    result, step = None, math.ceil(len(rows) / count)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        block = compute(rows[part], None if added is None else added[part])
        result = memory.empty((len(rows), block.shape[1]), rows) if result is None else result
        result[part] = block
    assert result is not None
    return result


def _layers(weight: Tensor, rows: int, precision: str, parts: int = 1) -> tuple[list[Layer], bool]:
    """One for each equal part of the weight, and whether they are packed."""
    if precision != "exact" and rounding.is_worthwhile(weight, rows):
        return [functools.partial(_lossy, weight, (index, parts), precision) for index in range(parts)], True
    pays = rows >= _MIN_PACKED_ROWS and 0 < weight.nbytes <= _MAX_PACKED_BYTES * parts
    packed = derived(weight, _pack_parts, parts) if pays else None
    matrices = packed or weight.contiguous().flatten(1).chunk(parts)
    return [functools.partial(_exact, matrix) for matrix in matrices], packed is not None


def _exact(weight: Tensor, rows: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None) -> Tensor:
    if rows.numel() == 0 or weight.numel() == 0:  # oneDNN refuses empty matrices.
        result = rows.new_zeros((len(rows), len(weight)))
        if bias is not None and result.numel():
            result += product(bias[:, None], bias.new_ones((1, 1)), None, activation)[:, 0]
        return result if residual is None else result + residual
    if residual is None:
        return product(rows.float(), weight, bias, activation)
    return product_with(rows.float(), weight, bias, "add", residual)


def _lossy(
    weight: Tensor,
    part: tuple[int, int],
    precision: str,
    rows: Tensor,
    bias: Tensor | None,
    activation: str,
    residual: Tensor | None,
) -> Tensor:
    result = lossy.linear(rows, weight, part, bias, activation, precision)
    return result if residual is None else result.float().add_(residual)


def _as_rows(x: Tensor) -> Tensor:
    return x.contiguous().view(math.prod(x.shape[:-1]), x.shape[-1])


def _pack_parts(weight: Tensor, parts: int) -> list[Tensor]:
    return [pack(part) for part in weight.flatten(1).chunk(parts)]
