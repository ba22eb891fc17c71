"""Linear layers and feed-forward blocks, with their activation and residual fused in."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor

from . import memory
from .derived import derived
from .onednn import SCRATCH_ELEMENTS, pack, product, product_with

# Packing saves about a tenth. Larger weights stay as they are, since a copy would double the model's memory.
_MAX_PACKED_BYTES = 8 << 20
_MIN_PACKED_ROWS = 256
_MIN_BLOCK_ROWS = 1024


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None) -> Tensor:
    rows = _as_rows(x)
    (prepared,) = _prepared(weight, len(rows))
    # A result too large for the heap is made in blocks, unless its weight would be rearranged for each.
    in_blocks = prepared.is_mkldnn and len(rows) * len(weight) > 4 * SCRATCH_ELEMENTS
    width = len(weight) if in_blocks else 0
    result = _by_blocks(lambda block, added: _layer(block, prepared, bias, activation, added), rows, residual, width)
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
) -> Tensor:
    rows = _as_rows(x)
    parts = 2 if gated else 1
    weights = _prepared(weight_in, len(rows), parts)
    biases = [None] * parts if bias_in is None else bias_in.chunk(parts)
    (last_weight,) = _prepared(weight_out, len(rows))

    def both_layers(block: Tensor, added: Tensor | None) -> Tensor:
        hidden = _layer(block, weights[-1], biases[-1], activation, None)
        if gated:
            hidden.mul_(_layer(block, weights[0], biases[0], "none", None))
        return _layer(hidden, last_weight, bias_out, "none", added)

    return _by_blocks(both_layers, rows, residual, weight_out.shape[1]).view(*x.shape[:-1], len(weight_out))


def _by_blocks(
    compute: Callable[[Tensor, Tensor | None], Tensor], rows: Tensor, residual: Tensor | None, scratch_width: int
) -> Tensor:
    """Each block of rows is small enough for `scratch_width` values a row to stay in cache."""
    added = None if residual is None else _as_rows(residual)
    count = scratch_width and len(rows) // max(_MIN_BLOCK_ROWS, SCRATCH_ELEMENTS // scratch_width)
    if count <= 1:
        return compute(rows, added)
    result, step = None, math.ceil(len(rows) / count)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        block = compute(rows[part], None if added is None else added[part])
        result = memory.empty((len(rows), block.shape[1]), rows) if result is None else result
        result[part] = block
    assert result is not None
    return result


def _layer(rows: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None) -> Tensor:
    if rows.numel() == 0 or weight.numel() == 0:  # oneDNN refuses empty matrices.
        result = rows.new_zeros((len(rows), len(weight)))
        if bias is not None and result.numel():
            result += product(bias[:, None], bias.new_ones((1, 1)), None, activation)[:, 0]
        return result if residual is None else result + residual
    if residual is None:
        return product(rows, weight, bias, activation)
    return product_with(rows, weight, bias, "add", residual)


def _as_rows(x: Tensor) -> Tensor:
    return x.contiguous().view(math.prod(x.shape[:-1]), x.shape[-1])


def _prepared(weight: Tensor, rows: int, parts: int = 1) -> list[Tensor]:
    pays = rows >= _MIN_PACKED_ROWS and 0 < weight.nbytes <= _MAX_PACKED_BYTES * parts
    packed = derived(weight, _pack_parts, parts) if pays else None
    return packed or list(weight.contiguous().flatten(1).chunk(parts))


def _pack_parts(weight: Tensor, parts: int) -> list[Tensor]:
    return [pack(part) for part in weight.flatten(1).chunk(parts)]
