"""Kernels for the operators of `graph/ops.py`. They need no compiler."""

from __future__ import annotations

from ...graph import ops
from . import attention, convolution, gpu, linear

if ops.library is not None:
    ops.library.impl("linear", linear.linear, "CPU")
    ops.library.impl("linear", gpu.linear, "CUDA")
    ops.library.impl("feed_forward", linear.feed_forward, "CPU")
    ops.library.impl("conv2d", convolution.conv2d, "CPU")
    ops.library.impl("enlarged_conv2d", convolution.enlarged_conv2d, "CPU")
    ops.library.impl("attention", attention.attention, "CPU")
