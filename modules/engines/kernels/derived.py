"""The one owner of derived weights: packed or transformed copies that make a kernel faster.

ComfyUI and other packs write to weights in place, by routes that leave no trace in pointers or
version counters. So a copy is trusted by content: each use projects the weight on a fixed random
vector, which reads it once, and derives again if the projection has moved.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")
_SPARE_MEMORY = 2 << 30
_entries: Any = WeakIdKeyDictionary()


def derived(weight: Tensor, derive: Callable[..., T], *settings: Any) -> T | None:
    """`derive(weight, *settings)`, kept while the weight lives. None if keeping it would not pay."""
    if not isinstance(weight, torch.nn.Parameter):  # A cast or patched copy, made for this call only.
        return None
    rows = weight.flatten(1)
    projection = torch.mv(rows, _direction(rows.shape[1]))
    known_projection, forms = _entries.get(weight, (None, {}))
    if known_projection is None or not torch.equal(projection, known_projection):
        forms = {}
        _entries[weight] = projection, forms
    form = (derive, weight.shape, *settings)
    if form not in forms:
        if psutil.virtual_memory().available < _SPARE_MEMORY + 4 * weight.nbytes:
            return None
        forms[form] = derive(weight, *settings)
    return forms[form]


def release() -> None:
    _entries.clear()


@functools.lru_cache(maxsize=256)
def _direction(length: int) -> Tensor:
    # At least 1 everywhere, so that no element goes unseen.
    return torch.rand(length, generator=torch.Generator().manual_seed(length), dtype=torch.float32, device="cpu") + 1
