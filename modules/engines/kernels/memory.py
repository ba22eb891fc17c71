"""CPU memory with few page faults: huge pages for large tensors, and reused scratch.

glibc maps each block over 32 MB afresh, and touching it 4 kB at a time costs more than most kernels do.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import sys
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from ..opaque import opaque

_MIN_BYTES = (32 << 20) - (64 << 10)
_HELD_BLOCKS = 16
_TRIM_SECONDS = 2.0
_BLOCK_ELEMENTS = 1 << 17
_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")
_scratch = threading.local()


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    size = math.prod(shape) * like.element_size()
    if size >= _MIN_BYTES and _HAS_HUGE_PAGES and like.is_cpu:
        with contextlib.suppress(OSError):  # A kernel without them, or no memory: torch then says so.
            block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            block.madvise(mmap.MADV_HUGEPAGE)
            return torch.frombuffer(block, dtype=like.dtype).view(*shape)
    return like.new_empty(shape)


def scratch(shape: Sequence[int]) -> Tensor:
    """Float32 memory that this thread's next call gives out again."""
    count = math.prod(shape)
    if len(getattr(_scratch, "block", ())) < count:
        with torch.inference_mode(False):  # So that it can be written in either mode.
            _scratch.block = torch.empty(count, dtype=torch.float32, device="cpu")
    return _scratch.block[:count].view(*shape)


def hold_heap() -> Tensor:
    """While the result lives, glibc keeps freed memory for the next tensor, where it would give it back.

    It gives back only what lies above the highest block in use. None of these is touched, so they cost no memory.
    """
    torch.empty(_MIN_BYTES, dtype=torch.uint8, device="cpu")  # Once such a block is freed, the next come from the heap.
    blocks = [torch.empty(_MIN_BYTES - (1 << 20), dtype=torch.uint8, device="cpu") for _ in range(_HELD_BLOCKS)]
    return blocks[-1]


def release() -> None:
    """glibc keeps freed memory that lies between blocks in use, unless it is asked."""
    vars(_scratch).clear()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        trim = threading.Timer(_TRIM_SECONDS, libc.malloc_trim, [0])  # By then the host has dropped the model too.
        trim.daemon = True
        trim.start()


@opaque
def in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """`tensor`, with its axes lying in memory in `order`."""
    permuted = tensor.permute(*order) if order else tensor
    if permuted.is_contiguous():
        return tensor
    if tensor.is_cpu and tensor.dtype == torch.float32 and tensor.nbytes < _MIN_BYTES:
        if tuple(order) == (0, 2, 3, 1) and tensor.is_contiguous():
            return _transposed(tensor, tensor.shape[1]).view(permuted.shape).permute(0, 3, 1, 2)
        if tuple(order) == (0, 1, 2, 3) and tensor.is_contiguous(memory_format=torch.channels_last):
            return _transposed(tensor.permute(0, 2, 3, 1), tensor.shape[2:].numel()).view(tensor.shape)
    result = empty(permuted.shape, tensor).permute([order.index(axis) for axis in range(len(order))])
    if not tensor.is_cpu or tensor.ndim != 4:
        return result.copy_(tensor)
    # A few rows of an image at a time, or each cache line is fetched once for every channel in it.
    rows = max(1, _BLOCK_ELEMENTS * tensor.shape[2] // tensor.numel())
    for target, source in zip(result.split(rows, 2), tensor.split(rows, 2), strict=True):
        target.copy_(source)
    return result


def _transposed(matrices: Tensor, rows: int) -> Tensor:
    """A channel shuffle is torch's one vectorised transposition: five times as fast as a copy."""
    as_pixels = matrices.view(1, len(matrices), 1, -1).permute(0, 3, 1, 2)
    return torch.native_channel_shuffle(as_pixels, rows).permute(0, 2, 3, 1).contiguous()
