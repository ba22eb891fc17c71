"""oneDNN's matrix product and convolution. torch's default product, MKL's, is half as fast on AMD processors."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

# glibc maps blocks over 32 MB afresh each time, and their page faults cost as much as the arithmetic.
SCRATCH_ELEMENTS = 2 << 20
_TYPICAL_ROWS = 1024
POST_OPERATORS = {
    "none": ("none", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "silu": ("swish", ""),
    "sigmoid": ("sigmoid", ""),
}


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    """activation(x @ weight.T + bias). `weight` is packed, or has no gaps: those make it 500 times slower."""
    name, algorithm = POST_OPERATORS[activation]
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, dense(bias), name, [], algorithm)


def product_with(x: Tensor, weight: Tensor, bias: Tensor | None, operation: str, other: Tensor) -> Tensor:
    """(x @ weight.T + bias), then "add" or "mul" with `other` of the same shape."""
    return torch.ops.mkldnn._linear_pointwise.binary(x, other, weight, dense(bias), operation)


def dense(bias: Tensor | None) -> Tensor | None:
    """oneDNN ignores a bias's strides."""
    return None if bias is None else bias.contiguous()


def pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight.default(weight.contiguous(), _TYPICAL_ROWS)


def convolve(x: Tensor, packed: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    operator = torch.ops.mkldnn._convolution_pointwise.default
    return operator(x, packed, dense(bias), padding, stride, [1, 1], 1, "none", [], "")


def pack_filters(weight: Tensor, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    operator = torch.ops.mkldnn._reorder_convolution_weight.default
    return operator(weight.contiguous(), padding, stride, [1, 1], 1, typical_image(weight))


def typical_image(weight: Tensor) -> list[int]:
    return [2, weight.shape[1], 64, 64]
