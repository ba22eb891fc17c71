"""The table from torch operators to OneFlow's. An operator that is not here runs in torch.

Each entry gets the call's arguments by their schema names, the first also as `x`, and `result`,
which has the output's shape. A condition sees torch tensors without data; a builder, OneFlow's.
A condition must be strict: a plan that fails to build ends OneFlow's work for the process.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import oneflow as flow

from . import layers
from .layers import combine, expand, narrow, reshape

Builder = Callable[[Any], Any]


@dataclass(frozen=True)
class Lowering:
    build: Builder
    applies: Callable[[Any], bool]


LOWERINGS: dict[str, Lowering] = {}


def lower(names: str, build: Builder, when: Callable[[Any], bool] = lambda a: True) -> None:
    for name in names.split():
        LOWERINGS[name if "::" in name else f"aten::{name}"] = Lowering(build, when)


def _axis(a: Any, axis: int) -> int:
    return axis % len(a.x.shape)


def _has_image_batch(rank: int) -> Callable[[Any], bool]:
    return lambda a: a.x.ndim == rank + 2 and not isinstance(a.padding, str) and a.groups == 1


# Shapes


def _permute(a: Any) -> Any:
    return flow.permute(a.x, [_axis(a, axis) for axis in a.dims])


def _move_axis(a: Any) -> Any:
    order = [axis for axis in range(len(a.x.shape)) if axis != _axis(a, a.source)]
    order.insert(_axis(a, a.destination), _axis(a, a.source))
    return flow.permute(a.x, order)


def _slice(a: Any) -> Any:
    axis = _axis(a, a.dim)
    return narrow(a.x, axis, range(a.x.shape[axis])[a.start : a.end].start, a.result.shape[axis])


def _pieces(a: Any) -> list[Any]:
    axis, start, pieces = _axis(a, a.dim), 0, []
    for piece in a.result:
        is_unbound = piece.ndim < len(a.x.shape)
        length = 1 if is_unbound else piece.shape[axis]
        pieces.append(reshape(narrow(a.x, axis, start, length), piece.shape))
        start += length
    return pieces


def _stack(a: Any) -> Any:
    axis = a.dim % a.result.ndim
    shape = [1 if index == axis else size for index, size in enumerate(a.result.shape)]
    return flow.cat([reshape(tensor, shape) for tensor in a.tensors], axis)


def _repeat(a: Any) -> Any:
    sizes = [1] * (a.result.ndim - len(a.x.shape)) + list(a.x.shape)
    x = reshape(a.x, sizes)
    for axis, count in enumerate(a.repeats):
        x = flow.cat([x] * count, axis) if count > 1 else x
    return x


def _repeat_interleave(a: Any) -> Any:
    return layers.take(a.x, _axis(a, a.dim), [index // a.repeats for index in range(a.result.shape[a.dim])])


def _pad_with_constant(a: Any) -> Any:
    x = a.x
    for offset in range(len(a.pad) // 2):
        axis = len(x.shape) - 1 - offset
        before, after = (
            [layers.filled(x, [*x.shape[:axis], size, *x.shape[axis + 1 :]], a.value or 0)] if size else []
            for size in a.pad[2 * offset : 2 * offset + 2]
        )
        x = flow.cat([*before, x, *after], axis) if before or after else x
    return x


def _enlarge(a: Any) -> Any:
    x = a.x
    for axis in range(2, a.result.ndim):
        x = layers.take(x, axis, layers.nearest_sources(x.shape[axis], a.result.shape[axis]))
    return x


def _is_whole_factor_or_sized(a: Any) -> bool:
    if getattr(a, "scale_factors", True) is None:
        return True
    return all(after in (before, 2 * before) for before, after in zip(a.x.shape[2:], a.result.shape[2:], strict=True))


lower("reshape view reshape_as view_as flatten unflatten squeeze unsqueeze", lambda a: reshape(a.x, a.result.shape))
lower("contiguous clone to type_as", lambda a: a.x)
lower("permute", _permute)
lower("transpose", lambda a: flow.transpose(a.x, _axis(a, a.dim0), _axis(a, a.dim1)))
lower("movedim", _move_axis, lambda a: isinstance(a.source, int))
lower("expand expand_as", lambda a: expand(a.x, a.result.shape))
lower("slice", _slice, lambda a: a.step == 1)
lower("narrow", lambda a: narrow(a.x, _axis(a, a.dim), a.start % a.x.shape[a.dim], a.length))
lower("select", lambda a: reshape(narrow(a.x, _axis(a, a.dim), a.index % a.x.shape[a.dim], 1), a.result.shape))
lower("chunk split split_with_sizes unbind", _pieces)
lower("cat concat", lambda a: flow.cat(list(a.tensors), a.dim % a.result.ndim))
lower("stack", _stack)
lower("repeat", _repeat, lambda a: max(a.repeats) <= 64)
lower("repeat_interleave", _repeat_interleave, lambda a: isinstance(a.repeats, int) and a.dim is not None)
lower(
    "pad constant_pad_nd",
    _pad_with_constant,
    lambda a: getattr(a, "mode", "constant") == "constant" and min(a.pad) >= 0,
)
lower("upsample_nearest2d upsample_nearest3d", _enlarge, _is_whole_factor_or_sized)

# Elementwise


def _is_plain_binary(a: Any) -> bool:
    is_number = type(a.other) in (int, float) and math.isfinite(a.other)
    return (is_number or hasattr(a.other, "shape")) and getattr(a, "rounding_mode", None) is None


def _scaled(a: Any) -> Any:
    return a.other if a.alpha == 1 else a.other * a.alpha


def _add_product(a: Any) -> Any:
    product = combine(operator.mul, a.tensor1, a.tensor2)
    return combine(operator.add, a.x, product if a.value == 1 else product * a.value)


lower("add", lambda a: combine(operator.add, a.x, _scaled(a)), _is_plain_binary)
lower("sub", lambda a: combine(operator.sub, a.x, _scaled(a)), _is_plain_binary)
lower("rsub", lambda a: combine(operator.add, a.x * -a.alpha, a.other), _is_plain_binary)
lower("mul", lambda a: combine(operator.mul, a.x, a.other), _is_plain_binary)
lower("div", lambda a: combine(operator.truediv, a.x, a.other), _is_plain_binary)
lower("addcmul", _add_product)
lower("pow", lambda a: a.x * a.x, lambda a: type(a.exponent) in (int, float) and a.exponent == 2)
lower("gelu", lambda a: layers.activate(a.x, "gelu" if a.approximate == "none" else "gelu_tanh"))
lower("silu", lambda a: layers.activate(a.x, "silu"))
for _name in ("neg", "exp", "sin", "cos", "tanh", "sigmoid", "sqrt", "rsqrt", "relu", "abs"):
    lower(_name, lambda a, function=getattr(flow, _name): function(a.x))  # type: ignore[misc]

# Reductions and norms


def _reduce(a: Any) -> Any:
    return reshape(flow.sum(a.x, sorted(_axis(a, axis) for axis in a.dim), keepdim=True), a.result.shape)


def _softmax(a: Any) -> Any:
    axis, last = _axis(a, a.dim), a.result.ndim - 1
    if axis == last:
        return flow.softmax(a.x, last)
    return flow.transpose(flow.softmax(flow.transpose(a.x, axis, last), last), axis, last)


def _over_axes(a: Any) -> bool:
    return bool(getattr(a, "dim", None))


def _rms_epsilon(a: Any) -> float:
    return 2.0**-23 if a.eps is None else a.eps


lower("sum", _reduce, _over_axes)
lower("mean", lambda a: _reduce(a) * (a.result.numel() / math.prod(a.x.shape)), _over_axes)
lower("softmax", _softmax)
lower("layer_norm", lambda a: layers.layer_norm(a.x, a.normalized_shape, a.weight, a.bias, a.eps))
lower("rms_norm", lambda a: layers.rms_norm(a.x, a.normalized_shape, a.weight, _rms_epsilon(a)))
lower("group_norm", lambda a: layers.group_norm(a.x, a.num_groups, a.weight, a.bias, a.eps))

# Layers


def _convolve(a: Any) -> Any:
    return layers.convolve(a.x, a.weight, a.bias, a.stride, a.padding, getattr(a, "dilation", [1]))


def _plus_residual(result: Any, a: Any) -> Any:
    return result if a.residual is None else result + a.residual


def _feed_forward(a: Any) -> Any:
    hidden = layers.linear(a.x, a.weight_in, a.bias_in)
    if a.gated:
        axis, width = len(hidden.shape) - 1, hidden.shape[-1] // 2
        hidden = narrow(hidden, axis, 0, width) * layers.activate(narrow(hidden, axis, width, width), a.activation)
    else:
        hidden = layers.activate(hidden, a.activation)
    return _plus_residual(layers.linear(hidden, a.weight_out, a.bias_out), a)


def _is_plain_attention(a: Any) -> bool:
    has_equal_heads = a.query.ndim == 4 and a.query.shape[:2] == a.key.shape[:2] == a.value.shape[:2]
    return has_equal_heads and a.attn_mask is None and not a.dropout_p and not a.is_causal


def _attend(a: Any) -> Any:
    return layers.attention(a.query, a.key, a.value, a.scale)


lower("linear", lambda a: layers.linear(a.x, a.weight, a.bias), lambda a: a.weight.ndim == 2)
lower("mm bmm", lambda a: flow.matmul(a.x, a.mat2))
lower(
    "matmul",
    lambda a: flow.matmul(a.x, a.other),
    lambda a: a.x.ndim == a.other.ndim > 1 and a.x.shape[:-2] == a.other.shape[:-2],
)
for _rank in (1, 2, 3):
    lower(f"conv{_rank}d", _convolve, _has_image_batch(_rank))
lower("scaled_dot_product_attention", _attend, _is_plain_attention)
lower("slipstream::attention", _attend)
lower(
    "slipstream::linear",
    lambda a: _plus_residual(layers.activate(layers.linear(a.x, a.weight, a.bias), a.activation), a),
)
lower("slipstream::feed_forward", _feed_forward)
lower("slipstream::conv2d", lambda a: _plus_residual(_convolve(a), a))
