"""Layers built from OneFlow's operators: its fused kernels on a GPU, and its fastest plain ones on a CPU."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import oneflow as flow
import torch

Tensor = Any
_MAX_SCORES = 32 << 20


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if tuple(x.shape) == tuple(shape) else flow.reshape(x, list(shape))


def narrow(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    return x if length == x.shape[axis] else flow.narrow(x, axis, start, length)


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    x = reshape(x, [1] * (len(shape) - len(x.shape)) + list(x.shape))
    return x if tuple(x.shape) == tuple(shape) else x.expand(*shape)


def filled(like: Tensor, shape: Sequence[int], value: float) -> Tensor:
    return flow._C.constant(tuple(shape), float(value), dtype=like.dtype, device=like.device)


def take(x: Tensor, axis: int, indices: list[int]) -> Tensor:
    if indices == list(range(x.shape[axis])):
        return x
    with flow._oneflow_internal.lazy_mode.guard(False):  # A constant of the plan, not a step in it.
        table = flow.tensor(indices, dtype=flow.int64, device=x.device)
    return flow._C.gather(x, table, axis)


def nearest_sources(before: int, after: int) -> list[int]:
    """Asks torch, whose rounding decides which pixel is nearest."""
    positions = torch.arange(before, dtype=torch.float32, device="cpu").view(1, 1, 1, -1)
    return torch.nn.functional.interpolate(positions, size=(1, after)).long().flatten().tolist()


def combine(operation: Callable[[Any, Any], Tensor], first: Tensor, second: Tensor | float) -> Tensor:
    """On a CPU, broadcasting anything but a row is ten times slower than expanding it first."""
    if isinstance(second, int | float) or first.is_cuda:
        return operation(first, second)
    shape = torch.broadcast_shapes(tuple(first.shape), tuple(second.shape))
    if tuple(first.shape) == shape and math.prod(second.shape) == second.shape[-1] == shape[-1]:
        return operation(first, reshape(second, shape[-1:]))
    return operation(expand(first, shape), expand(second, shape))


def activate(x: Tensor, name: str) -> Tensor:
    if name == "none":
        return x
    if name == "silu":
        return flow._C.silu(x)
    if x.is_cuda:
        return flow.nn.functional.gelu(x, approximate="none" if name == "gelu" else "tanh")
    if name == "gelu":
        return (flow.erf(x * math.sqrt(0.5)) * 0.5 + 0.5) * x
    # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), and `exp` is ten times as fast as `tanh`.
    return x / (flow.exp((x * x * 0.044715 + 1) * x * -math.sqrt(8 / math.pi)) + 1)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = flow._C.matmul(reshape(x, [math.prod(x.shape[:-1]), x.shape[-1]]), weight, transpose_b=True)
    return reshape(rows if bias is None else rows + bias, [*x.shape[:-1], weight.shape[0]])


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Sequence[int]) -> Tensor:
    rank = len(x.shape) - 2
    stride, padding, dilation = (list(values) * rank if len(values) == 1 else list(values) for values in geometry)
    function = getattr(flow.nn.functional, f"conv{rank}d")
    # On a CPU the built-in bias costs as much as the convolution.
    result = function(
        x, weight, bias if x.is_cuda else None, stride=stride, padding=padding, dilation=dilation, groups=1
    )
    return result if x.is_cuda else _per_channel(operator.add, result, bias)


def layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if x.is_cuda and (weight is None) == (bias is None):
        rows = reshape(x, [math.prod(x.shape) // math.prod(shape), *shape])  # It refuses to normalise every axis.
        return reshape(flow.nn.functional.layer_norm(rows, tuple(shape), weight, bias, eps), x.shape)
    result = _normalise(x, math.prod(shape), eps, centre=True)
    result = result if weight is None else combine(operator.mul, result, weight)
    return result if bias is None else combine(operator.add, result, bias)


def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float) -> Tensor:
    result = _normalise(x, math.prod(shape), eps, centre=False)
    return result if weight is None else combine(operator.mul, result, weight)


def group_norm(x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if x.is_cuda and weight is not None and bias is not None and len(x.shape) > 2 and hasattr(flow._C, "group_norm"):
        return flow._C.group_norm(x, weight, bias, True, groups, eps)
    result = _normalise(x, math.prod(x.shape[1:]) // groups, eps, centre=True)
    return _per_channel(operator.add, _per_channel(operator.mul, result, weight), bias)


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None, mask: Tensor | None) -> Tensor:
    batch, heads, length, width = query.shape
    scale = width**-0.5 if scale is None else scale
    if query.is_cuda and mask is None and _has_fused_attention() and width % 8 == 0 and value.shape[3] == width:
        return _fused_attention(query if scale == width**-0.5 else query * (scale * width**0.5), key, value)
    queries, keys, values = (reshape(x, [batch * heads, *x.shape[2:]]) for x in (query * scale, key, value))
    step = max(1, _MAX_SCORES // (batch * heads * key.shape[2]))
    blocks = []
    for start in range(0, length, step):
        count = min(step, length - start)
        scores = flow._C.matmul(narrow(queries, 1, start, count), keys, transpose_b=True)
        if mask is None:
            blocks.append(flow.matmul(flow.softmax(scores, 2), values))
        else:
            rows = reshape(mask, [1] * (4 - len(mask.shape)) + list(mask.shape))
            rows = rows if rows.shape[2] == 1 else narrow(rows, 2, start, count)
            weights = _masked_softmax(reshape(scores, [batch, heads, count, key.shape[2]]), rows)
            blocks.append(flow.matmul(reshape(weights, scores.shape), values))
    return reshape(flow.cat(blocks, 1) if len(blocks) > 1 else blocks[0], [batch, heads, length, value.shape[3]])


def _masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    """As in torch, a row that is masked throughout gives zeros, not NaN."""
    weights = flow.softmax(combine(operator.add, scores, flow.clamp(mask, min=torch.finfo(torch.float32).min)), 3)
    return combine(operator.mul, weights, (mask != -math.inf).to(scores.dtype))


def _has_fused_attention() -> bool:
    return any(hasattr(flow._C, f"fused_multi_head_attention_inference{version}") for version in ("", "_v2"))


def _fused_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    batch, heads, length, width = query.shape
    q, k, v = (reshape(flow.transpose(x, 1, 2), [batch, x.shape[2], heads * width]) for x in (query, key, value))
    if hasattr(flow._C, "fused_multi_head_attention_inference_v2"):
        layouts = {f"{name}_layout": "BM(HK)" for name in ("query", "key", "value", "output")}
        result = flow._C.fused_multi_head_attention_inference_v2(
            query=q, key=k, value=v, query_head_size=width, **layouts
        )
    else:
        result = flow._C.fused_multi_head_attention_inference(q, k, v, heads)
    return flow.transpose(reshape(result, [batch, length, heads, width]), 1, 2)


def _normalise(x: Tensor, width: int, eps: float, centre: bool) -> Tensor:
    """Scales each run of `width` values to unit power. In float32, where the squares cannot overflow."""
    rows = reshape(x, [math.prod(x.shape) // width, width]).to(flow.float32)
    if centre:
        rows = combine(operator.sub, rows, flow.mean(rows, 1, keepdim=True))
    rows = combine(operator.mul, rows, flow.rsqrt(flow.mean(rows * rows, 1, keepdim=True) + eps))
    return reshape(rows.to(x.dtype), x.shape)


def _per_channel(operation: Callable[[Any, Any], Tensor], x: Tensor, vector: Tensor | None) -> Tensor:
    return x if vector is None else combine(operation, x, reshape(vector, [vector.shape[0]] + [1] * (len(x.shape) - 2)))
