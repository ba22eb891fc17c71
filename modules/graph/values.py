"""JSON for the values in graphs and results, so that the cache needs no pickle."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from .errors import Uncapturable

Json = Any
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def encode(value: Any, reference: Callable[[Any], Json | None]) -> Json:
    """`reference` gives the JSON that points at a node, tensor or size, and None for anything else."""
    pointer = reference(value)
    if pointer is not None:
        return {"ref": pointer}
    cls = type(value)
    if value is None or cls in (bool, int, float, str):
        return value
    if cls is complex:
        return {"complex": [value.real, value.imag]}
    if cls in _TORCH_CONSTANTS:
        return {"torch": str(value).removeprefix("torch.")}
    if cls is torch.device:
        return {"device": str(value)}
    if dataclasses.is_dataclass(cls):
        fields = {field.name: encode(getattr(value, field.name), reference) for field in dataclasses.fields(cls)}
        return {"record": _class_path(cls), "fields": fields}
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        fields = {name: encode(item, reference) for name, item in zip(cls._fields, value, strict=True)}
        return {"record": _class_path(cls), "fields": fields}
    if cls in (list, torch.fx.immutable_collections.immutable_list):
        return [encode(item, reference) for item in value]
    if cls in (tuple, torch.Size):
        return {"tuple" if cls is tuple else "size": [encode(item, reference) for item in value]}
    if cls in (dict, torch.fx.immutable_collections.immutable_dict):
        return {"dict": [[encode(key, reference), encode(item, reference)] for key, item in value.items()]}
    raise Uncapturable(f"it gives back a {cls.__name__}")


def decode(data: Json, resolve: Callable[[Json], Any]) -> Any:
    if isinstance(data, list):
        return [decode(item, resolve) for item in data]
    if not isinstance(data, dict):
        return data
    match data:
        case {"ref": pointer}:
            return resolve(pointer)
        case {"tuple": items}:
            return tuple(decode(items, resolve))
        case {"size": items}:
            return torch.Size(decode(items, resolve))
        case {"dict": pairs}:
            return dict(decode(pairs, resolve))
        case {"torch": name}:
            return getattr(torch, name)
        case {"device": name}:
            return torch.device(name)
        case {"complex": parts}:
            return complex(*parts)
    return _find_class(data["record"])(**{name: decode(item, resolve) for name, item in data["fields"].items()})


def _class_path(cls: type) -> list[str]:
    path = [cls.__module__, *cls.__qualname__.split(".")]
    if _find_class(path) is not cls:
        raise Uncapturable(f"it gives back a {cls.__name__}, which cannot be found by name")
    return path


def _find_class(path: list[str]) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path[1:], sys.modules.get(path[0]))
