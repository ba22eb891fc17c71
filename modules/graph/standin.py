"""Builds stand-ins for a module and its arguments from their blueprint. The real ones stay untouched."""

from __future__ import annotations

import collections
import operator
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .blueprint import Blueprint, Path
from .fields import Fields
from .fingerprint import Known


class Touched(BaseException):
    """Ends a capture that used a placeholder. Not an `Exception`, which the model might catch."""


class Placeholder:
    """Stands for a value that is not in the key. It can be passed around; any use is reported."""

    __slots__ = ("_blind_modules", "_report")
    _blind_modules: frozenset[str]
    _report: Callable[[], None]

    def __init__(self, report: Callable[[], None], blind_modules: frozenset[str] = frozenset()) -> None:
        object.__setattr__(self, "_report", report)
        object.__setattr__(self, "_blind_modules", blind_modules)

    def _use(self, *args: Any, **kwargs: Any) -> Any:
        self._report()
        raise Touched

    def _used_blindly(self) -> bool:
        return sys._getframe(2).f_globals.get("__name__") in self._blind_modules

    def __getitem__(self, key: Any) -> Any:
        return self if self._used_blindly() else self._use()

    def __hash__(self) -> int:
        return 0 if self._used_blindly() else self._use()

    __class__ = property(_use)  # Catches `isinstance`.


_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift divmod"
_OTHER = (
    "getattr setattr setitem delitem call bool len iter next reversed contains index int float complex round "
    "neg pos abs invert eq ne lt le gt ge str repr format enter copy deepcopy"
)
for _name in (*_OTHER.split(), *_BINARY.split(), *(f"r{name}" for name in _BINARY.split())):
    setattr(Placeholder, f"__{_name}__", Placeholder._use)


class StandIns:
    """Builds stand-ins, and tells afterwards what the traced code did with them."""

    def __init__(self, revealed: dict[Path, Known], blind_modules: frozenset[str]) -> None:
        self._revealed = revealed
        self._blind_modules = blind_modules
        self._built: list[tuple[Any, Any]] = []
        self._owner: Any = None
        self.options: dict[Any, Any] = {}
        self._options_before: dict[Any, Any] = {}
        self.needed: list[Path] = []
        self.foreign: list[str] = []

    def build(self, blueprint: Blueprint, tensors: Sequence[torch.Tensor]) -> Any:
        if isinstance(blueprint, Known):
            return blueprint.value
        match blueprint:
            case "tensor", index:
                return tensors[index]
            case "size", index:
                return tensors[index].shape[0]
            case "opaque", label, type_name:
                return Placeholder(lambda: self.foreign.append(f"it uses {label}, a {type_name}"))
            case "withheld", path, _ if path in self._revealed:
                return self._revealed[path].value
            case "withheld", path, _:
                return Placeholder(lambda: self.needed.append(path), self._blind_modules)
            case "method", function:
                return types.MethodType(function.value, self._owner)
            case "sequence", cls, items:
                values = [self.build(item, tensors) for item in items]
                return self._remember(cls.value(*values) if hasattr(cls.value, "_fields") else cls.value(values))
            case "dict", cls, pairs, fields:
                mapping = cls.value.__new__(cls.value)
                base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
                for key, value in self._pairs(pairs, tensors).items():
                    base.__setitem__(mapping, key, value)  # A subclass may forbid writes.
                return self._remember(self._with_fields(mapping, fields, tensors))
            case "options", pairs:
                self.options = self._pairs(pairs, tensors)
                self._options_before = dict(self.options)
                return self.options
            case "object", cls, pairs:
                return self._with_fields(cls.value.__new__(cls.value), pairs, tensors)
        return self._module(blueprint, tensors)

    def state_changed(self) -> bool:
        """Whether the code wrote to a module or an argument, other than by setting an option."""
        return not self._options_before.keys() <= self.options.keys() or not all(
            len(now := _contents(container)) == len(before) and all(map(operator.is_, now, before))
            for container, before in self._built
        )

    def option_writes(self) -> dict[Any, Any]:
        before = self._options_before
        return {key: value for key, value in self.options.items() if key not in before or before[key] is not value}

    def _module(self, blueprint: Blueprint, tensors: Sequence[torch.Tensor]) -> torch.nn.Module:
        _, cls, attributes, parameters, buffers, children = blueprint
        holder = self._owner
        module = self._owner = object.__new__(cls.value)
        torch.nn.Module.__init__(module)
        tables = (vars(module), module._parameters, module._buffers, module._modules)
        for table, pairs in zip(tables, (attributes, parameters, buffers, children), strict=True):
            table.update(self._pairs(pairs, tensors))
            self._remember(table)
        self._owner = holder
        return module

    def _with_fields(self, instance: Any, pairs: Blueprint, tensors: Sequence[torch.Tensor]) -> Any:
        fields = Fields(instance)
        for name, value in self._pairs(pairs, tensors).items():
            fields[name] = value
        self._remember(fields)
        return instance

    def _pairs(self, pairs: Blueprint, tensors: Sequence[torch.Tensor]) -> dict[Any, Any]:
        return {key.value: self.build(value, tensors) for key, value in pairs}

    def _remember(self, container: Any) -> Any:
        if isinstance(container, list | Mapping):
            self._built.append((container, _contents(container)))
        return container


def _contents(container: list[Any] | Mapping[Any, Any]) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, Mapping) else list(container)
