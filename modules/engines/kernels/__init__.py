"""Kernels for the operators of `graph/ops.py`. They need no compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...graph import ops
from ..opaque import opaque
from . import attention, convolution, gpu, half, linear

Kernel = Callable[..., Tensor]


def _either(for_cpu_float32: Kernel, otherwise: Kernel) -> Kernel:
    whole = opaque(for_cpu_float32)

    @functools.wraps(for_cpu_float32, assigned=["__name__"])
    def kernel(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return (whole if x.is_cpu and x.dtype == torch.float32 else otherwise)(x, *args, **kwargs)

    return kernel


KERNELS = {
    "linear": _either(linear.linear, opaque(gpu.linear)),
    "feed_forward": opaque(linear.feed_forward),
    "conv2d": _either(convolution.conv2d, half.conv2d),
    "enlarged_conv2d": _either(convolution.enlarged_conv2d, half.enlarged_conv2d),
    "attention": _either(attention.attention, half.attention),
}

if ops.library is not None:
    for _name, _kernel in KERNELS.items():
        ops.library.impl(_name, _kernel, "CPU")
        ops.library.impl(_name, _kernel, "CUDA")
