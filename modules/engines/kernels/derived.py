"""The one owner of derived weights: packed, transformed or rounded copies that make a kernel faster.

ComfyUI and other packs write to weights in place, by routes that leave no trace in pointers or
version counters. So a copy is trusted by content. A weight's first use in a run reads all of it, as a
projection on a fixed random vector. Later uses read one element of every row and every column, which
shows any LoRA or scaling that is applied mid-run.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")
_SPARE_MEMORY = 2 << 30
_entries: Any = WeakIdKeyDictionary()
_run = object()


@dataclass
class _Entry:
    projection: Tensor
    diagonal: Tensor
    checked_in: object
    forms: dict[Any, Any] = field(default_factory=dict)


def derived(weight: Tensor, derive: Callable[..., T], *settings: Any) -> T | None:
    """`derive(weight, *settings)`, kept while the weight lives. None if keeping it would not pay."""
    if not isinstance(weight, torch.nn.Parameter):  # A cast or patched copy, made for this call only.
        return None
    forms, form = _current_entry(weight).forms, (derive, weight.shape, *settings)
    if form not in forms:
        free = torch.cuda.mem_get_info(weight.device)[0] if weight.is_cuda else psutil.virtual_memory().available
        if free < _SPARE_MEMORY + 4 * weight.nbytes:
            return None
        forms[form] = derive(weight, *settings)
    return forms[form]


def derived_or_fresh(weight: Tensor, derive: Callable[..., T], *settings: Any) -> T:
    """For a form that changes the result, which must not depend on free memory."""
    kept = derived(weight, derive, *settings)
    return derive(weight, *settings) if kept is None else kept


def crossing(weight: Tensor) -> Tensor:
    """An element of every row and every column. Of a contiguous weight it is a view."""
    return weight.reshape(-1)[:: _crossing_step(weight.shape)]


def doubt() -> None:
    """A run begins."""
    global _run
    _run = object()


def release() -> None:
    _entries.clear()


def release_gpus() -> None:
    """A run has ended. ComfyUI plans its next loads as if it could free all that is on the card."""
    for weight in [weight for weight, entry in list(_entries.items()) if not entry.diagonal.is_cpu]:
        _entries.pop(weight, None)


def _current_entry(weight: Tensor) -> _Entry:
    rows = weight.flatten(1)
    diagonal = crossing(weight)
    entry: _Entry | None = _entries.get(weight)
    if entry is not None and not (entry.diagonal.device == weight.device and entry.diagonal.equal(diagonal)):
        entry = None
    if entry is None or entry.checked_in is not _run:
        projection = torch.mv(rows.float(), _direction(rows.shape[1], weight.device))
        if entry is None or not entry.projection.equal(projection):
            entry = _entries[weight] = _Entry(projection, diagonal.clone(), _run)
        entry.checked_in = _run
    return entry


@functools.lru_cache(maxsize=256)
def _crossing_step(shape: torch.Size) -> int:
    rows, columns = shape[:1].numel(), shape[1:].numel()
    return next((step for step in range(min(rows, columns), 1, -1) if math.gcd(step, columns) == 1), 1)


@functools.lru_cache(maxsize=256)
def _direction(length: int, device: torch.device) -> Tensor:
    # At least 1 everywhere, so that no element goes unseen.
    noise = torch.rand(length, generator=torch.Generator().manual_seed(length), dtype=torch.float32, device="cpu")
    return noise.add_(1).to(device)
