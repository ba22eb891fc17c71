"""Chooses between equal methods by timing them on the first call of each shape."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

# A later method must beat the first by more than timing noise.
_MIN_GAIN = 1.05
_TIMED_CALLS = 3
_TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 3e-2}
_HEAD_START_CYCLES = 4_000_000  # About 2 ms.


class Choices:
    """Methods round differently, so the runtime keeps these across restarts."""

    def __init__(self) -> None:
        self.made: dict[str, str] = {}
        self.on_new: Callable[[], None] = lambda: None


choices = Choices()


def fastest(methods: Mapping[str, Callable[..., Tensor]], x: Tensor, *rest: Any) -> Tensor:
    """The first method is the usual one. Another must give its result, and may raise where it does not apply."""
    if len(methods) == 1:
        return next(iter(methods.values()))(x, *rest)
    sizes = [tuple(each.shape) if isinstance(each, Tensor) else each for each in (x, *rest)]
    key = f"{list(methods)} {_device_name(x.device)} {x.dtype} {sizes}"
    name = choices.made.get(key)
    if name is None:
        calls = {name: functools.partial(method, x, *rest) for name, method in methods.items()}
        name = choices.made[key] = _race(calls, x.device)
        choices.on_new()
    return methods[name](x, *rest)


def device_seconds(call: Callable[[], Any], device: torch.device) -> float:
    """On an NVIDIA card, without the time that launching takes, since a replay has none."""
    if device.type != "cuda":
        before = time.perf_counter()
        call()
        return time.perf_counter() - before
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        call()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1000


def _race(calls: Mapping[str, Callable[[], Tensor]], device: torch.device) -> str:
    usual, *others = calls
    expected = _sample(calls[usual]())
    seconds = {usual: _least_seconds(calls[usual], device) / _MIN_GAIN}
    for name in others:
        with contextlib.suppress(RuntimeError):
            error = (_sample(calls[name]()) - expected).float().norm() / expected.float().norm()
            if error <= _TOLERANCES[expected.dtype]:
                seconds[name] = _least_seconds(calls[name], device)
    return min(seconds, key=seconds.__getitem__)


def _sample(result: Tensor) -> Tensor:
    """Eight channels or heads or so, as a whole second result would raise a VAE's peak memory."""
    return result[:, :: max(1, result.shape[1] // 8)].clone()


def _least_seconds(call: Callable[[], Tensor], device: torch.device) -> float:
    return min(device_seconds(call, device) for _ in range(_TIMED_CALLS))


@functools.cache
def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
