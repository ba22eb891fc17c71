"""What each fused operator means, in plain torch. It also serves the tensors that a kernel does not suit."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def group_norm(
    x: Tensor,
    offset: Tensor | None,
    added: Tensor | None,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str,
) -> Tensor:
    """Of x, plus a convolution's bias, plus a tensor such as the time embedding."""
    x = finish_conv(x, offset, added)
    return ACTIVATIONS[activation](functional.group_norm(x.contiguous(), groups, weight, bias, eps))


def finish_conv(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    x = x if bias is None else x + bias[:, None, None]
    return x if residual is None else x + residual


def gated_sum(x: Tensor, gate: Tensor | None, residual: Tensor | None) -> Tensor:
    if residual is None:
        return x
    return x + residual if gate is None else torch.addcmul(residual, x, gate)


def layer_norm(
    x: Tensor,
    gate: Tensor | None,
    residual: Tensor | None,
    is_rms: bool,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    scale: Tensor | None,
    shift: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The gated sum, and its norm along the last axis, scaled and shifted."""
    total = gated_sum(x, gate, residual)
    width: Any = total.shape[-1:]
    normal = torch.rms_norm(total, width, weight, eps) if is_rms else torch.layer_norm(total, width, weight, bias, eps)  # type: ignore[arg-type]
    return total, gated_sum(normal, scale, shift)


def gated_unit(x: Tensor, gate: Tensor, activation: str) -> Tensor:
    return x * ACTIVATIONS[activation](gate)


def append_activated(first: Tensor, x: Tensor, activation: str, axis: int) -> Tensor:
    return torch.cat([first, ACTIVATIONS[activation](x)], axis)


def norm_and_rotate(
    parts: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    eps: float | None,
    axis: int,
    shape: Sequence[int] | None,
    matrices: Tensor,
) -> Tensor:
    """The parts' RMS norms, joined along `axis` and given `shape`, with each pair of channels rotated."""
    normal = [torch.rms_norm(x, x.shape[-1:], weight, eps) for x, weight in zip(parts, weights, strict=True)]
    joined = torch.cat(normal, axis) if len(normal) > 1 else normal[0]
    return torch.ops.comfy_kitchen.apply_rope1(joined if shape is None else joined.reshape(*shape), matrices)
