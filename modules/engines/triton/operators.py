"""The operators of `plain.py` on the kernels: which tensors suit each, and how its work is tiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ..opaque import opaque
from . import kernels, plain

_DTYPES = (torch.float16, torch.bfloat16)
_TILE = 2048  # Elements for a program of four warps: two 16-byte loads a thread.
_MAX_ITEMS = 65535  # The length of a grid's second and third axes.
_MAX_NORM_WIDTH = 8192  # A row must fit in registers.
_MAX_STRIPS = 256
_MAX_GROUP = 128
_SUM_ROWS, _SUM_COLUMNS = 32, 64
OPERATORS: dict[Any, Any] = {}


class _Unsuited(Exception):
    pass


def _implements(meaning: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    def register(function: Callable[..., Any]) -> None:
        @functools.wraps(function)
        def operator(*args: Any) -> Any:
            try:
                return function(*args)
            except _Unsuited:
                return meaning(*args)

        OPERATORS[meaning] = opaque(operator)

    return register


@_implements(plain.group_norm)
def _group_norm(
    x: Tensor, offset: Any, added: Any, groups: int, weight: Any, bias: Any, eps: float, activation: str
) -> Tensor:
    _require_alike(x, offset, added, weight, bias)
    _require(x.ndim == 4 and x.shape[1] // groups <= _MAX_GROUP)
    if added is not None and added.shape not in ((len(x), x.shape[1], 1, 1), (1, x.shape[1], 1, 1)):
        x, offset, added = OPERATORS[plain.finish_conv](x, offset, added), None, None
    pixels = _pixels(x)
    batch, count, width = pixels.shape
    strip = cdiv(count, _MAX_STRIPS * _SUM_ROWS) * _SUM_ROWS
    strips, group = cdiv(count, strip), width // groups
    sums, factors = (x.new_empty((batch, *shape, width), dtype=torch.float32) for shape in ((strips, 2), (2,)))
    grid = strips, cdiv(width, _SUM_COLUMNS), batch
    launch(kernels.channel_sums, grid, sums, pixels, count, strip, width, _SUM_ROWS, _SUM_COLUMNS)
    by_item = None if added is None else _matrices(added.flatten(1)[:, None], (batch, 1, width))
    operands = factors, sums, pixels, _vector(offset), by_item, _vector(weight), _vector(bias), eps
    sizes = count, strips, width, group, _MAX_STRIPS, next_power_of_2(group)
    launch(kernels.group_factors, (groups, batch), *operands, *sizes, num_warps=8)
    out = _pointwise(torch.empty_like(pixels), pixels, factors[:, :1], factors[:, 1:], None, outer=activation)
    return _image(out, x)


@_implements(plain.finish_conv)
def _finish_conv(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    _require_alike(x, bias, residual)
    _require(residual is None or residual.shape == x.shape)
    pixels, added = _pixels(x), None if residual is None else _pixels(residual)
    return _image(_pointwise(torch.empty_like(pixels), pixels, None, bias, added), x)


@_implements(plain.gated_sum)
def _gated_sum(x: Tensor, gate: Tensor, residual: Tensor) -> Tensor:
    return _pointwise(_new_rows(x, gate, residual), x, gate, residual, None)


@_implements(plain.gated_unit)
def _gated_unit(x: Tensor, gate: Tensor, activation: str) -> Tensor:
    return _pointwise(_new_rows(x, gate), gate, x, None, None, inner=activation)


@_implements(plain.append_activated)
def _append_activated(first: Tensor, x: Tensor, activation: str, axis: int) -> Tensor:
    _require_alike(x, first)
    _require(x.ndim == 3 and axis in (2, -1) and first.shape[:-1] == x.shape[:-1] and first.numel() > 0)
    out = x.new_empty((*x.shape[:2], first.shape[2] + x.shape[2]))
    _pointwise(out[..., : first.shape[2]], first, None, None, None)
    _pointwise(out[..., first.shape[2] :], x, None, None, None, inner=activation)
    return out


@_implements(plain.layer_norm)
def _layer_norm(
    x: Tensor, gate: Any, residual: Any, is_rms: bool, weight: Any, bias: Any, eps: Any, scale: Any, shift: Any
) -> tuple[Tensor, Tensor]:
    _require_alike(x, weight, bias, scale, shift)
    out = _new_rows(x, gate, residual)
    batch, rows, width = out.shape
    _require(width <= _MAX_NORM_WIDTH)
    total = x if residual is None else torch.empty_like(out)
    matrices = [_matrices(each, out.shape) for each in (out, total, x, gate, residual, scale, shift)]
    columns = next_power_of_2(width)
    block, warps = max(1, _TILE // columns), max(4, 4 * columns // _TILE)
    settings = _epsilon(eps), rows, width, is_rms, block, columns
    grid = cdiv(rows, block), 1, batch
    launch(kernels.layer_norm, grid, *matrices, _vector(weight), _vector(bias), *settings, num_warps=warps)
    return total, out


@_implements(plain.norm_and_rotate)
def _norm_and_rotate(
    parts: Sequence[Tensor], weights: Sequence[Any], eps: Any, axis: int, shape: Any, matrices: Tensor
) -> Tensor:
    _require_alike(*parts, *weights)
    _require(matrices.ndim == 6 and matrices.device == parts[0].device and all(w is not None for w in weights))
    _require(shape is None or len(parts) == 1)
    heads_first = matrices.shape[1] == 1 and matrices.shape[2] > 1  # The matrices are the same for all heads.
    shaped = list(parts) if shape is None else [parts[0].reshape(shape)]
    _require(all(x.ndim == 4 and x.numel() and x.stride(3) == 1 for x in shaped))
    _require(len(parts) == 1 or axis == (2 if heads_first else 1))
    *tokens, table = (x.transpose(1, 2) if heads_first else x for x in (*shaped, matrices))
    batch, _, heads, width = tokens[0].shape
    length = sum(x.shape[1] for x in tokens)
    each_head = parts[0].shape[-1] == width
    _require(each_head or (not heads_first and parts[0].shape == (batch, length, heads * width)))
    _require(all((len(x), *x.shape[2:]) == (batch, heads, width) for x in tokens) and batch <= _MAX_ITEMS)
    _require(len(table) in (1, batch) and table.shape[1:] == (length, 1, width // 2, 2, 2))
    block = next_power_of_2(heads)
    _require(width == next_power_of_2(width) > 1 and block * width <= _MAX_NORM_WIDTH)
    out = tokens[0].new_empty((batch, length, heads, width))  # As attention wants it.
    lengths, warps = [x.shape[1] for x in tokens], max(4, 4 * block * width // _TILE)
    entries = table.contiguous().expand(batch, *table.shape[1:])
    for *tensors, weight in zip(out.split(lengths, 1), tokens, entries.split(lengths, 1), weights, strict=True):
        operands = [(tensor, *tensor.stride()[:3]) for tensor in tensors]
        settings = _epsilon(eps), heads, width, each_head, block
        grid = tensors[0].shape[1], batch
        launch(kernels.norm_and_rotate, grid, *operands, _vector(weight), *settings, num_warps=warps)
    return out.transpose(1, 2) if heads_first else out


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    out = args[0] if isinstance(args[0], Tensor) else args[0][0]
    with torch.cuda.device_of(out):
        kernel[grid](*args, **options)


def _pointwise(
    out: Tensor, x: Tensor, gate: Any, first: Any, second: Any, inner: str = "none", outer: str = "none"
) -> Tensor:
    batch, rows, width = out.shape
    # The largest power of two in the width, so that no thread is idle.
    columns = min(256, max(width & -width, min(32, next_power_of_2(width))))
    matrices = [_matrices(each, out.shape) for each in (out, x, gate, first, second)]
    grid = cdiv(rows, _TILE // columns), cdiv(width, columns), batch
    launch(kernels.pointwise, grid, *matrices, rows, width, inner, outer, _TILE // columns, columns)
    return out


def _matrices(x: Tensor | None, shape: Sequence[int]) -> tuple[Tensor, int, int] | None:
    """As the kernels take it. An axis of length 1 gets the stride 0, so that its real one compiles nothing."""
    if x is None:
        return None
    _require(1 <= x.ndim <= 3 and x.shape[-1] == shape[2] and x.stride(-1) == 1 and shape[0] <= _MAX_ITEMS)
    x = x[(None,) * (3 - x.ndim)]
    _require(len(x) in (1, shape[0]) and x.shape[1] in (1, shape[1]))
    return x, x.stride(0) * (len(x) > 1), x.stride(1) * (x.shape[1] > 1)


def _new_rows(*operands: Any) -> Tensor:
    _require_alike(*operands)
    out = operands[0].new_empty(torch.broadcast_tensors(*(x for x in operands if x is not None))[0].shape)
    _require(out.ndim == 3 and out.numel() > 0)
    return out


def _pixels(image: Tensor) -> Tensor:
    _require(len(image) <= _MAX_ITEMS)
    return image.permute(0, 2, 3, 1).contiguous().flatten(1, 2)


def _image(pixels: Tensor, like: Tensor) -> Tensor:
    return pixels.unflatten(1, like.shape[2:]).permute(0, 3, 1, 2)


def _vector(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _epsilon(eps: float | None) -> float:
    """torch's RMS norm takes that of the type which it computes in."""
    return torch.finfo(torch.float32).eps if eps is None else eps


def _require_alike(x: Tensor, *others: Tensor | None) -> None:
    is_alike = all(other is None or (other.dtype, other.device) == (x.dtype, x.device) for other in others)
    _require(is_alike and x.dtype in _DTYPES and x.numel() > 0)


def _require(condition: bool) -> None:
    if not condition:
        raise _Unsuited
