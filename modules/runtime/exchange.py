"""Passes CPU tensors to another process through a file in memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 64
_MIN_BYTES = 1 << 24


def put(tensors: Sequence[Tensor], path: str) -> dict[str, Any]:
    """Returns what `get` needs, as JSON. The file grows as needed."""
    places, end = [], 0
    for tensor in tensors:
        strides = torch.empty_like(tensor, device="meta").stride()
        places.append([str(tensor.dtype).removeprefix("torch."), list(tensor.shape), strides, end])
        end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    parcel = {"path": path, "size": max(_MIN_BYTES, 1 << end.bit_length()), "places": places}
    for target, tensor in zip(get(parcel), tensors, strict=True):
        target.copy_(tensor)
    return parcel


def get(parcel: dict[str, Any]) -> list[Tensor]:
    """Views, which the next `put` to that file overwrites."""
    memory, tensors = _mapped(parcel["path"], parcel["size"]), []
    for dtype, shape, strides, start in parcel["places"]:
        tensors.append(memory[start:].view(getattr(torch, dtype)).as_strided(shape, strides))
    return tensors


def release() -> None:
    _mapped.cache_clear()


@functools.cache
def _mapped(path: str, size: int) -> Tensor:
    with torch.inference_mode(False):  # So that it can be written in either mode.
        return torch.from_file(path, shared=True, size=size, dtype=torch.uint8, device="cpu")
