"""The first-use check: is a compiled call right, and is it faster than stock?"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..graph.errors import Uncapturable
from ..graph.values import encode

# Relative L2 error, by the coarsest dtype in the call. On a GPU, torch runs float32 convolutions in TF32.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TF32_TOLERANCE = 5e-3
_LOSSY_TOLERANCES = {"exact": 0.0, "fast": 5e-2, "8bit": 2e-1}
# A result that cancels to nearly nothing is judged as if its values were this large.
_SMALLEST_SCALE = 1e-3
_SLOWER = 1.1
_ROUNDS = 4
_TIMER_NOISE_SECONDS = 2e-4


def difference(ours: Any, stock: Any, operands: Sequence[Tensor], precision: str) -> str | None:
    """How two results differ beyond rounding, or None."""
    try:
        (our_form, our_tensors), (stock_form, stock_tensors) = _split(ours), _split(stock)
    except Uncapturable as obstacle:
        return str(obstacle)
    if our_form != stock_form:
        return "its result has another form than stock's"
    involved = [*operands, *stock_tensors]
    tolerance = (
        max((_TOLERANCES.get(tensor.dtype, 0.0) for tensor in involved), default=0.0) or _TOLERANCES[torch.float32]
    )
    if any(tensor.is_cuda for tensor in involved):
        tolerance = max(tolerance, _TF32_TOLERANCE)
    tolerance = max(tolerance, _LOSSY_TOLERANCES[precision])
    error = max(map(_relative_error, our_tensors, stock_tensors), default=0.0)
    return None if error <= tolerance else f"its result is off by {error:.1e}, and {tolerance:.0e} is allowed"


class Race:
    """Our first calls at one size against stock's one. Timing is noisy, so we lose only by losing each."""

    def __init__(self, stock_seconds: float) -> None:
        self.stock_seconds = stock_seconds
        self.best_seconds = math.inf
        self._rounds = 0

    def record(self, seconds: float) -> None:
        self.best_seconds = min(self.best_seconds, seconds)
        self._rounds += 1

    @property
    def is_lost(self) -> bool:
        return not self.is_open and self.is_behind

    @property
    def is_behind(self) -> bool:
        return self.best_seconds > _SLOWER * self.stock_seconds + _TIMER_NOISE_SECONDS

    @property
    def is_open(self) -> bool:
        return self._rounds < _ROUNDS


def seconds_for(call: Callable[[], Any], device: torch.device) -> float:
    finish(device)
    start = time.perf_counter()
    call()
    finish(device)
    return time.perf_counter() - start


def same_noise(device: torch.device) -> Any:
    """A context after which the random generators are as before."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


def finish(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _split(result: Any) -> tuple[str, list[Tensor]]:
    tensors = []

    def reference(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        tensors.append(value)
        return f"{value.shape} {value.dtype} {value.device}"

    return repr(encode(result, reference)), tensors


def _relative_error(ours: Tensor, stock: Tensor) -> float:
    if not (stock.is_floating_point() or stock.is_complex()):
        return 0.0 if torch.equal(ours, stock) else float("inf")
    if stock.dtype.itemsize < 4:
        ours, stock = ours.float(), stock.float()
    finite = stock.isfinite()
    if not finite.all():
        if not torch.equal(ours[~finite].nan_to_num(), stock[~finite].nan_to_num()):
            return float("inf")
        ours, stock = ours[finite], stock[finite]
    scale = max(float(stock.norm()), _SMALLEST_SCALE * max(1, stock.numel()) ** 0.5)
    return float((ours - stock).norm().nan_to_num(float("inf"))) / scale
