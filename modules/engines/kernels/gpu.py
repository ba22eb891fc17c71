"""Linear layers in lower precision on NVIDIA cards, from torch's own kernels."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from . import rounding
from .derived import derived_or_fresh

_ALIGNMENT = 8  # cuBLAS needs it of both sides of an 8-bit matrix.


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: None, *, precision: str = "exact"
) -> Tensor:
    """Only `graph/precision.py` puts it in a graph, with no activation and no residual."""
    result = None
    if weight.ndim == 2 and rounding.is_worthwhile(weight, x.shape[:-1].numel()):
        result = _in_8_bits(x, weight, bias) if precision == "8bit" else _with_half_sums(x, weight, bias)
    return (functional.linear(x, weight, bias) if result is None else result).contiguous()


def _with_half_sums(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch offers this only as a process-wide flag."""
    flags = torch.backends.cuda.matmul
    before, flags.allow_fp16_accumulation = flags.allow_fp16_accumulation, True
    try:
        return functional.linear(x, weight, bias)
    finally:
        flags.allow_fp16_accumulation = before


def _in_8_bits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if any(size % _ALIGNMENT for size in weight.shape):
        return None
    matrix = derived_or_fresh(weight, rounding.round_rows)
    if matrix.values is None or (rows := rounding.round_rows(x.flatten(0, -2).contiguous())).values is None:
        return None
    result = (torch._int_mm(rows.values, matrix.values.t()) * rows.scale[:, None]).mul_(matrix.scale)
    return (result if bias is None else result.add_(bias)).to(x.dtype).view(*x.shape[:-1], len(weight))
