"""Convolution and attention in half precision, from torch's own kernels. Made for tensor cores.

They keep no derived weights. What they compute from a weight alone, a replay hoists out of the steps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...graph.ops import conv2d_size
from .choice import fastest

aten = torch.ops.aten
# cuDNN compiles its attention for each shape, which a short one would never repay.
_MIN_RACED_SCORES = 1 << 20
_HEAD_ALIGNMENT = 8


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int], residual: Tensor | None
) -> Tensor:
    if (*weight.shape[2:], *stride, *padding) == (1, 1, 1, 1, 0, 0):
        result = functional.linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
    else:
        methods: dict[str, Any] = {"direct": _direct}
        height, width = conv2d_size(x, weight, stride, padding)
        if x.is_cuda and 0 < len(x) * height * width < len(weight):
            methods["unfolded"] = _unfolded
        result = fastest(methods, x, weight, bias, stride, padding)
    result = _channels_last(result)
    return result if residual is None else result.add_(residual)


def _direct(x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]) -> Tensor:
    return functional.conv2d(_channels_last(x), _channels_last(weight), bias, stride, padding)


def _unfolded(x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int]) -> Tensor:
    """Where the weight is larger than the image's windows, rearrange those, and use the weight as it lies."""
    padded = functional.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    windows = padded.unfold(2, weight.shape[2], stride[0]).unfold(3, weight.shape[3], stride[1])
    return functional.linear(windows.movedim(1, 3).flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)


def enlarged_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, height: int, width: int) -> Tensor:
    methods: dict[str, Any] = {"enlarged": _enlarged}
    if x.is_cuda and x.numel() and (height, width) == (2 * x.shape[2], 2 * x.shape[3]):
        methods["folded"] = _folded
    return _channels_last(fastest(methods, x, weight, bias, height, width))


def _enlarged(x: Tensor, weight: Tensor, bias: Tensor | None, height: int, width: int) -> Tensor:
    return _direct(functional.interpolate(x, (height, width)), weight, bias, [1, 1], [1, 1])


def _folded(x: Tensor, weight: Tensor, bias: Tensor | None, height: int, width: int) -> Tensor:
    """A doubled pixel reaches 4x4 results, each through the sum of up to four taps: 2.25 times less arithmetic."""
    sums = functional.avg_pool2d(weight, 2, stride=1, padding=1, divisor_override=1)
    filters = _channels_last(sums.flip(2, 3).transpose(0, 1))
    return functional.conv_transpose2d(_channels_last(x), filters, bias, stride=2, padding=1)


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    names = _usable_attention(query, key, value)
    is_long = query.shape[2] * key.shape[2] >= _MIN_RACED_SCORES
    return fastest({name: _ATTENTION[name] for name in (names if is_long else names[:1])}, query, key, value, scale)


def _usable_attention(query: Tensor, key: Tensor, value: Tensor) -> list[str]:
    """Flash comes first, as in ComfyUI. It and the others are called directly, so no global flag is touched."""
    if not query.is_cuda or query.shape[3] % _HEAD_ALIGNMENT:
        return ["torch"]
    cuda = torch.backends.cuda
    given = cuda.SDPAParams(query, key, value, None, 0.0, False, False)
    tests = {"flash": cuda.can_use_flash_attention, "cudnn": cuda.can_use_cudnn_attention}
    tests["efficient"] = cuda.can_use_efficient_attention
    return [name for name, can_use in tests.items() if can_use(given)] or ["torch"]


def _by(operator: Callable[..., Any], *fixed: Any) -> Callable[..., Tensor]:
    def method(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        result = operator(query, key, value, *fixed, scale=scale)
        return (result if isinstance(result, Tensor) else result[0]).transpose(1, 2).contiguous().transpose(1, 2)

    return method


_ATTENTION = {
    "torch": _by(aten.scaled_dot_product_attention.default),
    "flash": _by(aten._scaled_dot_product_flash_attention.default),
    "cudnn": _by(aten._scaled_dot_product_cudnn_attention.default, None, False),
    "efficient": _by(aten._scaled_dot_product_efficient_attention.default, None, False),
}


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)
