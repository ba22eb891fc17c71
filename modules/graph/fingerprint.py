"""Text that stands for Python code and constants, and is the same in every process."""

from __future__ import annotations

import enum
import functools
import hashlib
import sys
import types
from collections.abc import Mapping
from typing import Any

import torch

from .fields import Fields
from .watch import Watch

# Code that is fixed by the library versions in the key, or that cannot change a result.
_LIBRARIES = frozenset(
    {"torch", "sympy", "mpmath", "numpy", "einops", "psutil", "packaging", "typing_extensions", "optree"}
    | set(sys.stdlib_module_names)
)
_OWN_PACKAGE = __name__.rsplit(".", 2)[0] + "."
_CONSTANT_TYPES = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
# Fixed by the versions in the key, and with far too many members to watch at each call.
_FIXED_CLASSES = (*torch.Tensor.__mro__, torch.nn.Module)
_MAX_DEPTH = 4
_MAX_ITEMS = 256
_MAX_CACHED_CLASSES = 1024


class Known(str):
    """The text of a value for keys, carrying the value for rebuilding."""

    value: Any


def known(text: str, value: Any) -> Known:
    result = Known(text)
    result.value = value
    return result


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode("utf-8", "backslashreplace")).hexdigest()[:32]


def is_constant(value: Any) -> bool:
    return type(value) in _CONSTANT_TYPES or isinstance(value, enum.Enum) or _is_numpy_scalar(value)


def constant(value: Any) -> Known:
    return known(f"{type(value).__name__}:{value!r}", value)


def is_library(module_name: str | None) -> bool:
    name = module_name or "builtins"
    return name.partition(".")[0] in _LIBRARIES or name.startswith(_OWN_PACKAGE)


def fingerprint(value: Any, watch: Watch, depth: int = _MAX_DEPTH) -> str:
    """Describe what code could read from `value`, and add its changeable parts to `watch`."""
    if is_constant(value):
        return constant(value)
    if isinstance(value, torch.Tensor):
        return f"tensor{tuple(value.shape)}{value.dtype}"
    if isinstance(value, types.ModuleType):
        return f"module:{value.__name__}"
    if isinstance(value, type):
        return _name(value) if depth < _MAX_DEPTH else class_fingerprint(value, watch)
    if isinstance(value, types.BuiltinFunctionType | torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return f"builtin:{getattr(value, '__module__', '')}.{value.__name__}"
    if depth == 0:
        return _name(type(value))
    if isinstance(value, types.FunctionType):
        return _function(value, watch, depth)
    return repr([_name(type(value)), *(fingerprint(part, watch, depth - 1) for part in _parts(value, watch))])


_classes: dict[type, tuple[Known, Watch]] = {}


def class_fingerprint(cls: type, watch: Watch) -> Known:
    """Covers every method and class attribute, so a pack that patches a class changes the key."""
    cached = _classes.get(cls)
    if cached is None or not cached[1].holds():
        own = Watch()
        members = [_class_members(base, own) for base in cls.__mro__ if base not in _FIXED_CLASSES]
        if len(_classes) >= _MAX_CACHED_CLASSES:
            _classes.clear()
        cached = _classes[cls] = known(f"{cls.__name__}:{digest(members)}", cls), own
    watch.include(cached[1])
    return cached[0]


def _class_members(cls: type, watch: Watch) -> list[tuple[str, str]]:
    namespace = vars(cls)
    watch.members(namespace)
    members = []
    for name, member in sorted(namespace.items()):
        is_bookkeeping = name.startswith("__") and not isinstance(member, types.FunctionType)
        if not is_bookkeeping and name != "__init__":
            watch.entry(namespace, name)
            members.append((name, fingerprint(member, watch, _MAX_DEPTH - 1)))
    return members


def _function(function: types.FunctionType, watch: Watch, depth: int) -> str:
    captured = []
    for cell in function.__closure__ or ():
        if cell != types.CellType():
            if not is_library(function.__globals__.get("__name__")):
                watch.attribute(cell, "cell_contents")
                captured.append(cell.cell_contents)
            elif isinstance(cell.cell_contents, types.FunctionType):  # A decorator, such as `no_grad`.
                captured.append(cell.cell_contents)
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    # ComfyUI's blocks scribble on their shared `transformer_options={}` default.
    captured += [default for default in defaults if type(default) is not dict]
    return digest([_code(function.__code__), *(fingerprint(part, watch, depth - 1) for part in captured)])


@functools.lru_cache(maxsize=8192)
def _code(code: types.CodeType) -> str:
    def literal(value: Any) -> str:
        if isinstance(value, types.CodeType):
            return _code(value)
        return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)

    return digest([code.co_code, code.co_names, code.co_varnames, [literal(value) for value in code.co_consts]])


def _parts(value: Any, watch: Watch) -> list[Any]:
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, tuple | list | set | frozenset | dict):
        return _contents(value, watch) if len(value) <= _MAX_ITEMS else [len(value)]
    is_namespace = type(value).__name__ in ("Namespace", "SimpleNamespace")
    if is_namespace or not is_library(type(value).__module__):
        return _contents(Fields(value), watch)
    return []


def _contents(container: Any, watch: Watch) -> list[Any]:
    if isinstance(container, Mapping):
        watch.mapping(container)
        return [part for item in container.items() for part in item]
    if isinstance(container, set | frozenset):
        watch.members(container)
        return sorted(filter(is_constant, container), key=repr)
    if isinstance(container, list):
        watch.sequence(container)
    return list(container)


def _name(cls: type) -> str:
    return f"type:{cls.__qualname__}"


def _is_numpy_scalar(value: Any) -> bool:
    return type(value).__module__ == "numpy" and getattr(value, "shape", None) == () and not hasattr(value, "__len__")
