"""The table's entries that compute: ATen's, and the fused ones of `graph/ops.py`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import oneflow as flow
import torch

from . import layers
from .layers import combine, narrow, reshape
from .shapes import enlarge
from .table import axis_of, lower

# Elementwise


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_plain_binary(a: Any) -> bool:
    has_operands = isinstance(a.x, torch.Tensor) and (isinstance(a.other, torch.Tensor) or _is_number(a.other))
    return has_operands and _is_number(getattr(a, "alpha", 1)) and getattr(a, "rounding_mode", None) is None


def _same_in_oneflow(name: str) -> Callable[[Any], Any]:
    return lambda a: getattr(flow, name)(a.x)


def _bounds(a: Any) -> list[Any]:
    return [getattr(a, "min", None), getattr(a, "max", None)]


def _has_ordered_bounds(a: Any) -> bool:
    given = [bound for bound in _bounds(a) if bound is not None]
    return all(map(_is_number, given)) and given == sorted(given)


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
lower("addcmul", _add_product, lambda a: _is_number(a.value))
lower("clamp clamp_min clamp_max", lambda a: flow.clamp(a.x, *_bounds(a)), _has_ordered_bounds)
lower("reciprocal", lambda a: layers.filled(a.x, a.x.shape, 1) / a.x)
lower("square", lambda a: a.x * a.x)
lower("pow", lambda a: a.x * a.x, lambda a: _is_number(a.exponent) and a.exponent == 2)
lower("gelu", lambda a: layers.activate(a.x, "gelu" if a.approximate == "none" else "gelu_tanh"))
lower("silu", lambda a: layers.activate(a.x, "silu"))
for _name in ("neg", "exp", "sin", "cos", "tanh", "sigmoid", "sqrt", "rsqrt", "relu", "abs"):
    lower(_name, _same_in_oneflow(_name))

# Reductions and norms


def _reduce(a: Any, factor: float = 1) -> Any:
    """In float32, since a sum may overflow where the mean does not."""
    total = flow.sum(a.x.to(flow.float32), sorted(axis_of(a, axis) for axis in a.dim), keepdim=True)
    return reshape((total if factor == 1 else total * factor).to(a.x.dtype), a.result.shape)


def _softmax(a: Any) -> Any:
    axis, last = axis_of(a, a.dim), a.result.ndim - 1
    if axis == last:
        return flow.softmax(a.x, last)
    return flow.transpose(flow.softmax(flow.transpose(a.x, axis, last), last), axis, last)


def _over_axes(a: Any) -> bool:
    return bool(getattr(a, "dim", None))


def _rms_epsilon(a: Any) -> float:
    return 2.0**-23 if a.eps is None else a.eps


lower("sum", _reduce, _over_axes)
lower("mean", lambda a: _reduce(a, a.result.numel() / math.prod(a.x.shape)), _over_axes)
lower("softmax", _softmax)
lower("layer_norm", lambda a: layers.layer_norm(a.x, a.normalized_shape, a.weight, a.bias, a.eps))
lower("rms_norm", lambda a: layers.rms_norm(a.x, a.normalized_shape, a.weight, _rms_epsilon(a)))
lower("group_norm", lambda a: layers.group_norm(a.x, a.num_groups, a.weight, a.bias, a.eps))

# Layers


def _has_image_batch(rank: int) -> Callable[[Any], bool]:
    return lambda a: a.x.ndim == rank + 2 and not isinstance(a.padding, str) and a.groups == 1


def _has_plain_weights(a: Any) -> bool:
    return a.weight.ndim == 2 and (a.bias is None or a.bias.shape == a.weight.shape[:1])


def _convolve(a: Any) -> Any:
    return layers.convolve(a.x, a.weight, a.bias, a.stride, a.padding, getattr(a, "dilation", [1]))


def _add_matrix_product(a: Any) -> Any:
    product = flow.matmul(*((a.mat1, a.mat2) if hasattr(a, "mat1") else (a.batch1, a.batch2))) * a.alpha
    # With beta = 0, x may be uninitialised memory.
    return product if a.beta == 0 else combine(operator.add, product, a.x * a.beta)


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
    # On a GPU, torch has a fused kernel that takes a mask, and OneFlow has none.
    return has_equal_heads and (a.attn_mask is None or not a.query.is_cuda) and not a.dropout_p and not a.is_causal


def _attend(a: Any) -> Any:
    return layers.attention(a.query, a.key, a.value, a.scale, getattr(a, "attn_mask", None))


lower("linear", lambda a: layers.linear(a.x, a.weight, a.bias), _has_plain_weights)
lower("mm bmm", lambda a: flow.matmul(a.x, a.mat2))
lower("addmm baddbmm", _add_matrix_product, lambda a: _is_number(a.alpha) and _is_number(a.beta))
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
lower("slipstream::enlarged_conv2d", lambda a: layers.convolve(enlarge(a), a.weight, a.bias, [1], [1], [1]))
lower("slipstream::feed_forward", _feed_forward)
lower("slipstream::conv2d", lambda a: _plus_residual(_convolve(a), a))
