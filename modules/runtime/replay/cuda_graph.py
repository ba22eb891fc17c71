"""A raw CUDA graph. Inductor's graph trees fail under cudaMallocAsync, which is ComfyUI's default allocator."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable

import torch

# Waiting for the card is forbidden while any thread captures.
_lock = threading.RLock()
# A graph uses its stream's cuBLAS workspace, so no two may share one. Each stream ever used keeps a workspace.
_idle_streams: dict[torch.device, list[torch.cuda.Stream]] = collections.defaultdict(list)


def is_possible(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


class CudaGraph:
    """`work` must read and write tensors that outlive the graph, and keep none that it makes.

    Its kernels must have run before, so that they are loaded and planned.
    """

    def __init__(self, work: Callable[[], None], device: torch.device) -> None:
        self._device = device
        self._graph: torch.cuda.CUDAGraph | None = None
        with _lock, torch.cuda.device(device):
            self._stream = _idle_streams[device].pop() if _idle_streams[device] else torch.cuda.Stream()
            usual = torch.cuda.current_stream()
            self._stream.wait_stream(usual)
            with torch.cuda.stream(self._stream):
                small = torch.ones((16, 16), dtype=torch.float16, device=device)
                torch.addmm(small[0], small @ small, small)  # The workspaces must not be made inside the graph.
                self._graph = _capture(work, small)
            usual.wait_stream(self._stream)

    def replay(self) -> None:
        assert self._graph is not None
        self._graph.replay()

    def __del__(self) -> None:
        if self._graph is None or sys.is_finalizing():
            return
        with _lock, torch.cuda.device(self._device):
            torch.cuda.synchronize()
            self._graph = None
            _idle_streams[self._device].append(self._stream)
            if torch.cuda.get_allocator_backend() == "native":
                torch.cuda.empty_cache()
            else:  # The driver keeps a graph's memory in a pool that torch never trims.
                driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
                driver.cuDeviceGraphMemTrim(torch.cuda.current_device())


def _capture(work: Callable[[], None], scratch: torch.Tensor) -> torch.cuda.CUDAGraph:
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        work()
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            _recover(pool, scratch)
            raise
    return graph


def _recover(pool: tuple[int, int], scratch: torch.Tensor) -> None:
    """After a broken capture, torch's allocator and random generator both believe that it goes on."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
    with contextlib.suppress(RuntimeError):
        scratch.zero_()  # The next launch reports the old error once more.
    sound = torch.cuda.CUDAGraph()
    sound.capture_begin(capture_error_mode="thread_local")
    scratch.zero_()
    sound.capture_end()
