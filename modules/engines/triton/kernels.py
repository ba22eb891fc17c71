"""The kernels. All compute in float32, and round once. Sizes that users change are not specialised on."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2 z).
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x


@triton.jit
def _place(rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's tile of [item, row, column]. Rows go along the grid's first axis, the only long one."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return tl.program_id(2).to(tl.int64), row, column, (row < rows) & (column < width)


@triton.jit
def _at(matrices: tl.tuple, place: tl.tuple) -> tl.tensor:
    """`matrices` is a pointer, with the strides between items and between rows."""
    return matrices[0] + place[0] * matrices[1] + place[1] * matrices[2] + place[2]


@triton.jit
def _load(matrices: tl.tuple, place: tl.tuple) -> tl.tensor:
    return tl.load(_at(matrices, place), place[3], other=0).to(tl.float32)


@triton.jit
def _load_vector(vector: tl.tensor, column: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(vector + column, column < width, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def pointwise(
    out: tl.tuple, x: tl.tuple, gate: tl.tuple, first: tl.tuple, second: tl.tuple, rows: tl.tensor, WIDTH: tl.constexpr,
    INNER: tl.constexpr, OUTER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """outer(inner(x) * gate + first + second)"""
    place = _place(rows, WIDTH, ROWS, COLUMNS)
    value = _activate(_load(x, place), INNER)
    if gate is not None:
        value *= _load(gate, place)
    if first is not None:
        value += _load(first, place)
    if second is not None:
        value += _load(second, place)
    tl.store(_at(out, place), _activate(value, OUTER), place[3])


@triton.jit(do_not_specialize=["rows"])
def layer_norm(
    out: tl.tuple, total: tl.tuple, x: tl.tuple, gate: tl.tuple, residual: tl.tuple, scale: tl.tuple, shift: tl.tuple,
    weight: tl.tensor, bias: tl.tensor, eps: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, IS_RMS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    place = _place(rows, WIDTH, ROWS, COLUMNS)
    value = _load(x, place)
    if gate is not None:
        value *= _load(gate, place)
    if residual is not None:
        value += _load(residual, place)
        tl.store(_at(total, place), value, place[3])
    if not IS_RMS:
        value = tl.where(place[3], value - tl.sum(value, 1, keep_dims=True) / WIDTH, 0)
    value *= tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / WIDTH + eps)
    if weight is not None:
        value *= _load_vector(weight, place[2], WIDTH)
    if bias is not None:
        value += _load_vector(bias, place[2], WIDTH)
    if scale is not None:
        value = value * _load(scale, place) + _load(shift, place)
    tl.store(_at(out, place), value, place[3])


@triton.jit(do_not_specialize=["pixels", "strip"])
def channel_sums(
    sums: tl.tensor, x: tl.tensor, pixels: tl.tensor, strip: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Over one strip of pixels: each channel's distances from its first pixel, and their squares.

    Squares of the values themselves would cancel where a channel's mean is far from zero.
    """
    item, start = tl.program_id(2).to(tl.int64), tl.program_id(0).to(tl.int64) * strip
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x += item * pixels * WIDTH
    pivot = _load_vector(x, column, WIDTH)
    distances, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    done = 0
    while done < strip:
        row = start + done + tl.arange(0, ROWS)[:, None]
        inside = (row < pixels) & (column < WIDTH)
        distance = tl.where(inside, tl.load(x + row * WIDTH + column, inside, other=0).to(tl.float32) - pivot, 0)
        distances += distance
        squares += distance * distance
        done += ROWS
    sums += (item * tl.num_programs(0) + tl.program_id(0)) * 2 * WIDTH + column
    tl.store(sums, tl.sum(distances, 0, keep_dims=True), column < WIDTH)
    tl.store(sums + WIDTH, tl.sum(squares, 0, keep_dims=True), column < WIDTH)


@triton.jit(do_not_specialize=["pixels", "strips"])
def group_factors(
    factors: tl.tensor, sums: tl.tensor, x: tl.tensor, offset: tl.tensor, added: tl.tuple, weight: tl.tensor,
    bias: tl.tensor, eps: tl.tensor, pixels: tl.tensor, strips: tl.tensor, WIDTH: tl.constexpr, GROUP: tl.constexpr,
    STRIPS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """For each channel of one group, the a and b with which its norm is a * x + b."""
    item, strip = tl.program_id(1).to(tl.int64), tl.arange(0, STRIPS)[:, None]
    end = (tl.program_id(0) + 1) * GROUP
    column = end - GROUP + tl.arange(0, COLUMNS)[None, :]
    sums += (item * strips + strip) * 2 * WIDTH + column
    inside = (strip < strips) & (column < end)
    distance = tl.sum(tl.load(sums, inside, other=0), 0, keep_dims=True) / pixels
    square = tl.sum(tl.load(sums + WIDTH, inside, other=0), 0, keep_dims=True) / pixels
    moved = tl.zeros((1, COLUMNS), tl.float32)
    if offset is not None:
        moved += _load_vector(offset, column, end)
    if added is not None:
        moved += _load_vector(added[0] + item * added[1], column, end)
    means = _load_vector(x + item * pixels * WIDTH, column, end) + distance + moved
    mean = tl.sum(means) / GROUP
    spread = tl.where(column < end, means - mean, 0)
    a = tl.rsqrt(tl.sum(tl.maximum(square - distance * distance, 0) + spread * spread) / GROUP + eps)
    a += tl.zeros((1, COLUMNS), tl.float32)
    if weight is not None:
        a *= _load_vector(weight, column, end)
    b = (moved - mean) * a
    if bias is not None:
        b += _load_vector(bias, column, end)
    factors += item * 2 * WIDTH + column
    tl.store(factors, a, column < end)
    tl.store(factors + WIDTH, b, column < end)


@triton.jit
def norm_and_rotate(
    out: tl.tuple, x: tl.tuple, matrices: tl.tuple, weight: tl.tensor, eps: tl.tensor, HEADS: tl.constexpr,
    WIDTH: tl.constexpr, EACH_HEAD: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One token's heads. `out`, `x` and `matrices` are pointers with their strides between items, tokens and heads."""
    token, item = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    head, column = tl.arange(0, ROWS)[:, None].to(tl.int64), tl.arange(0, WIDTH)[None, :]
    inside = head < HEADS
    value = tl.load(x[0] + item * x[1] + token * x[2] + head * x[3] + column, inside, other=0).to(tl.float32)
    if EACH_HEAD:
        value *= tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / WIDTH + eps)
        value *= tl.load(weight + column).to(tl.float32)
    else:
        value *= tl.rsqrt(tl.sum(value * value) / (HEADS * WIDTH) + eps)
        value *= tl.load(weight + head * WIDTH + column, inside, other=0).to(tl.float32)
    entries = tl.load(matrices[0] + item * matrices[1] + token * matrices[2] + tl.arange(0, 2 * WIDTH)).to(tl.float32)
    for_even, for_odd = tl.split(tl.reshape(entries, (1, WIDTH // 2, 2, 2)))
    even, odd = tl.split(tl.reshape(value, (ROWS, WIDTH // 2, 2)))
    value = tl.reshape(even[:, :, None] * for_even + odd[:, :, None] * for_odd, (ROWS, WIDTH))
    tl.store(out[0] + item * out[1] + token * out[2] + head * out[3] + column, value, inside)
