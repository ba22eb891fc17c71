"""The fused operators that the rewrites put in a graph. `engines/kernels` implements them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_SCHEMAS = {
    # activation(x @ weight.T + bias) + residual
    "linear": "Tensor x, Tensor weight, Tensor? bias, str activation, Tensor? residual",
    # Two linears. If `gated`, the first one's second half is activated and multiplies its first half.
    "feed_forward": "Tensor x, Tensor weight_in, Tensor? bias_in, str activation, bool gated,"
    " Tensor weight_out, Tensor? bias_out, Tensor? residual",
    # conv2d(x) + residual, in channels-last layout.
    "conv2d": "Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, Tensor? residual",
    # A 3x3 conv2d with padding 1, of x enlarged by nearest neighbours. In channels-last layout.
    "enlarged_conv2d": "Tensor x, Tensor weight, Tensor? bias, SymInt height, SymInt width",
    # Unmasked attention over [batch, heads, length, width], laid out as [batch, length, heads, width].
    "attention": "Tensor query, Tensor key, Tensor value, float? scale",
}
NAMES = tuple(_SCHEMAS)


def _linear(x: Tensor, weight: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _feed_forward(x: Tensor, *rest: Any, **_: Any) -> Tensor:
    return _linear(x, rest[4])


def conv2d_size(x: Tensor, weight: Tensor, stride: list[int], padding: list[int]) -> list[int]:
    return [(x.shape[2 + i] + 2 * padding[i] - weight.shape[2 + i]) // stride[i] + 1 for i in (0, 1)]


def _conv2d(x: Tensor, weight: Tensor, bias: Any, stride: list[int], padding: list[int], *_: Any, **__: Any) -> Tensor:
    return x.new_empty((x.shape[0], *conv2d_size(x, weight, stride, padding), weight.shape[0])).permute(0, 3, 1, 2)


def _enlarged_conv2d(x: Tensor, weight: Tensor, bias: Any, height: int, width: int, **_: Any) -> Tensor:
    return x.new_empty((x.shape[0], height, width, weight.shape[0])).permute(0, 3, 1, 2)


def _attention(query: Tensor, key: Tensor, value: Tensor, scale: Any, **__: Any) -> Tensor:
    batch, heads, length, _ = query.shape
    return query.new_empty((batch, length, heads, value.shape[3])).transpose(1, 2)


_SHAPE_RULES: list[Any] = [_linear, _feed_forward, _conv2d, _enlarged_conv2d, _attention]
# The pack may be imported twice, from custom_nodes and from pip, but an operator is defined once.
library = None if hasattr(torch.ops.slipstream, "linear") else torch.library.Library("slipstream", "FRAGMENT")
if library is not None:
    for _name, _shape_rule in zip(_SCHEMAS, _SHAPE_RULES, strict=True):
        library.define(f'{_name}({_SCHEMAS[_name]}, *, str precision="exact") -> Tensor')
        torch.library.register_fake(f"slipstream::{_name}", _shape_rule, lib=library)
