"""Describes a module and its arguments as a blueprint: the capture's key, and all that it may see.

A capture runs on stand-ins built from the blueprint alone (`standin.py`), so it cannot depend on
anything that the key leaves out. A blueprint is a tree of `Known` constants and these tuples:

    ("tensor", index)  ("size", index)  ("opaque", label, type name)  ("withheld", path, type name)
    ("sequence", class, items)  ("dict", class, pairs, fields)  ("options", pairs)  ("object", class, pairs)
    ("module", class, attributes, parameters, buffers, children)  ("method", function)
"""

from __future__ import annotations

import collections
import re
import types
from collections.abc import Mapping
from typing import Any

import torch

from .errors import Uncapturable
from .fields import Fields
from .fingerprint import Known, class_fingerprint, constant, fingerprint, is_constant, is_library, known
from .watch import Watch

Blueprint = Any
Path = tuple[str, ...]

MAX_VALUES = 50_000
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
# torch's own slot for a compiled call. Regions sit there, so no pack's `forward` is disturbed.
CALL_SLOT = "_compiled_call_impl"
_MODULE_MACHINERY = (frozenset(vars(torch.nn.Module())) - {"training"}) | {CALL_SLOT, "forward"}
# A block's number is seldom read, and in the key it would give each block a capture of its own.
_POSITION = re.compile(r"((layer|block)_)?(id|idx|index|num|number)")
_MAX_SYMBOLIC_INT = 1 << 24
# Among the revealed paths, this one turns off symbolic numbers, for code that needs real ones.
FIXED_NUMBERS: Path = ("", "")


class Inline:
    """Marks a function of ours, passed in the options, as code that a capture may run."""

    def __init__(self, function: Any) -> None:
        self.blueprint = known(f"inline:{function.__name__}", function)


class OwnCall:
    """Base class of what we put in `CALL_SLOT`, to tell it from `torch.compile`'s."""


class Conventions:
    """What a host knows about its own modules. The defaults suit plain torch."""

    # An argument that holds a dict of bookkeeping, of which a block reads only a little.
    options_name: str | None = None
    # Modules whose code only uses withheld values as keys into tables that `options` emptied.
    blind_modules: frozenset[str] = frozenset()

    def options(self, module: torch.nn.Module, options: dict[str, Any]) -> dict[str, Any]:
        return options

    def attributes(self, module: torch.nn.Module, attributes: dict[str, Any]) -> dict[str, Any]:
        return attributes

    def lends_weights(self, module: torch.nn.Module) -> bool:
        """Whether the host hands out this layer's real `weight` and `bias` on request."""
        return False


class _Describer:
    def __init__(self) -> None:
        self.watch = Watch()
        self._enclosing: set[int] = set()
        self._count = 0

    def describe(self, value: Any, label: str) -> Blueprint:
        if is_constant(value):
            return constant(value)
        self._count += 1
        if self._count > MAX_VALUES:
            raise Uncapturable(f"it holds more than {MAX_VALUES} values")
        if id(value) in self._enclosing:
            return _opaque(value, label)
        self._enclosing.add(id(value))
        try:
            return self._composite(value, label)
        finally:
            self._enclosing.discard(id(value))

    def _composite(self, value: Any, label: str) -> Blueprint:
        cls = type(value)
        if cls in (tuple, list, torch.Size) or (isinstance(value, tuple) and hasattr(cls, "_fields")):
            items = tuple(self._member(value, index, label) for index in range(len(value)))
            if cls is list:
                self._watch_list(value)
            return "sequence", self._class(cls), items
        is_own_dict = isinstance(value, dict) and not is_library(cls.__module__)  # A configuration, often.
        if (cls in (dict, collections.OrderedDict) or is_own_dict) and all(map(is_constant, value)):
            fields = self._pairs(Fields(value), label) if is_own_dict else ()
            return "dict", self._class(cls), self._pairs(value, label), fields
        if _is_plain_object(value):
            return "object", self._class(cls), self._pairs(Fields(value), label)
        return _opaque(value, label)

    def _member(self, owner: Any, key: Any, label: str) -> Blueprint:
        return self.describe(owner[key], label)

    def _pairs(self, mapping: Mapping[Any, Any], label: str) -> Blueprint:
        return tuple((constant(key), self._member(mapping, key, f"{label}.{key}")) for key in mapping)

    def _watch_list(self, items: list[Any]) -> None:
        pass

    def _class(self, cls: type) -> Blueprint:
        return known(cls.__name__, cls) if is_library(cls.__module__) else class_fingerprint(cls, self.watch)


class Structure(_Describer):
    """A module tree. Weights are read from their slots at each call and never held."""

    def __init__(self, module: torch.nn.Module, conventions: Conventions, with_children: bool = True) -> None:
        super().__init__()
        self._with_children = with_children
        self._conventions = conventions
        self._current = module
        self.slots: list[tuple[Any, Any]] = []
        # Layers whose weights the host lends, each with the slot index of its weight and bias.
        self.lenders: list[tuple[torch.nn.Module, dict[str, int]]] = []
        self.withheld: dict[Path, Known] = {}
        self.blueprint: Blueprint = None
        self.obstacle: str | None = None
        try:
            self.blueprint = self._module(module, "")
        except Uncapturable as obstacle:
            self.obstacle = str(obstacle)
        self._slot_types = list(map(type, self.weights()))

    def weights(self) -> list[torch.Tensor]:
        return [owner[key] for owner, key in self.slots]

    def holds(self) -> bool:
        return self.watch.holds() and list(map(type, self.weights())) == self._slot_types

    def _module(self, module: torch.nn.Module, label: str) -> Blueprint:
        namespace = vars(module)
        self.watch.members(namespace)
        self.watch.attribute(module, "__class__")
        self._refuse_patched(module, f"its layer {label}" if label else "it")
        self._enclosing.add(id(module))
        self._current = module
        cls = class_fingerprint(type(module), self.watch)
        own = {name: value for name, value in namespace.items() if name not in _MODULE_MACHINERY}
        attributes = tuple(
            (constant(name), self._attribute(namespace, name, value, f"{label}.{name}".lstrip(".")))
            for name, value in sorted(self._conventions.attributes(module, own).items())
        )
        first_parameter = len(self.slots)
        lends = self._conventions.lends_weights(module)
        parameters = self._pairs(module._parameters, label)
        if lends:
            names = [key for _, key in self.slots[first_parameter:]]
            self.lenders.append((module, {name: first_parameter + offset for offset, name in enumerate(names)}))
        buffers = self._pairs(module._buffers, label)
        self.watch.mapping(module._modules)
        children = tuple(
            (constant(name), self._child(child, f"{label}.{name}".lstrip(".")) if self._with_children else None)
            for name, child in module._modules.items()
        )
        self._enclosing.discard(id(module))
        return "module", cls, attributes, parameters, buffers, children

    def _child(self, child: torch.nn.Module | None, label: str) -> Blueprint:
        return (
            self.describe(child, label) if child is None or id(child) in self._enclosing else self._module(child, label)
        )

    def _refuse_patched(self, module: torch.nn.Module, label: str) -> None:
        hooks = (module._forward_hooks, module._forward_pre_hooks)
        for table in hooks:
            self.watch.members(table)
        if any(hooks):
            raise Uncapturable(f"{label} has a forward hook")
        if "forward" in vars(module):
            self.watch.entry(vars(module), "forward")
            # A patch that has been removed often leaves the class's own method behind.
            if module.forward != types.MethodType(type(module).forward, module):
                raise Uncapturable(f"{label} has its forward replaced")
        if not isinstance(getattr(module, CALL_SLOT), OwnCall | None):
            raise Uncapturable(f"{label} is compiled by torch.compile")

    def _attribute(self, namespace: dict[str, Any], name: str, value: Any, label: str) -> Blueprint:
        if type(value) is int and _POSITION.fullmatch(name):
            self.watch.entry(namespace, name)
            self.withheld["", "", label] = constant(value)
            return "withheld", ("", "", label), "int"
        if name in namespace and namespace[name] is value:
            return self._member(namespace, name, label)
        if name in namespace:
            self.watch.entry(namespace, name)
        return self.describe(value, label)

    def _member(self, owner: Any, key: Any, label: str) -> Blueprint:
        value = owner[key]
        if isinstance(value, torch.Tensor):
            self.slots.append((owner, key))
            is_lent = owner is self._current._parameters and self._conventions.lends_weights(self._current)
            if not is_lent and not is_plain_tensor(value):
                raise Uncapturable(f"{label.lstrip('.')} is a {type(value).__name__}, not a plain tensor")
            return "tensor", len(self.slots) - 1
        if not isinstance(owner, tuple):
            self.watch.entry(owner, key)
        return self.describe(value, label)

    def _pairs(self, mapping: Mapping[Any, Any], label: str) -> Blueprint:
        self.watch.members(mapping)
        return super()._pairs(mapping, label)

    def _watch_list(self, items: list[Any]) -> None:
        self.watch.sequence(items)

    def _composite(self, value: Any, label: str) -> Blueprint:
        if isinstance(value, types.MethodType) and value.__self__ is self._current:
            return "method", self._composite(value.__func__, label)
        if isinstance(value, torch.nn.Module) and not value._modules and not value._parameters:
            holder = self._current  # An activation, say, that a helper object holds.
            blueprint, self._current = self._module(value, label), holder
            return blueprint
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType | type):
            return known(fingerprint(value, self.watch), value)
        return super()._composite(value, label)


class Call(_Describer):
    """The arguments of one call. Lists, and values in the options, are withheld unless their path is in `revealed`."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: Any = None,
        shown: Any = None,
        revealed: frozenset[Path] = frozenset(),
        withheld_attributes: Mapping[Path, Known] = types.MappingProxyType({}),
    ) -> None:
        """`options` is the caller's dict among the arguments, and `shown` what the capture gets instead."""
        super().__init__()
        self.has_symbolic_numbers = False
        self.lists: tuple[str, ...] = ()
        self.options = options
        self._shown = shown
        self._revealed = revealed
        self.inputs: list[torch.Tensor] = []
        self._indices: dict[int, int] = {}
        self._sizes = [size for arg in (*args, *kwargs.values()) if type(arg) is torch.Tensor for size in arg.shape]
        self.blueprint = (
            tuple(self._argument(arg, f"argument {index}") for index, arg in enumerate(args)),
            tuple((name, self._argument(arg, name)) for name, arg in kwargs.items()),
            tuple(item for item in withheld_attributes.items() if item[0] in revealed),
        )

    def describe(self, value: Any, label: str) -> Blueprint:
        if isinstance(value, torch.Tensor):
            if not is_plain_tensor(value):
                raise Uncapturable(f"{label} is a {type(value).__name__}, not a plain tensor")
            index = self._indices.setdefault(id(value), len(self.inputs))
            if index == len(self.inputs):
                self.inputs.append(value)
            return "tensor", index
        # A number that divides a size, such as a frame count, is taken to vary as sizes do.
        if type(value) is int and value > 1 and any(size % value == 0 for size in self._sizes if size):
            return self._size(value)
        return super().describe(value, label)

    def _argument(self, value: Any, label: str) -> Blueprint:
        if type(value) is list:  # Often a cache that is only passed on.
            self.lists += (label,)
            if ("", label) not in self._revealed:
                return "withheld", ("", label), "list"
        return self.describe(value, label)

    def _composite(self, value: Any, label: str) -> Blueprint:
        if value is self.options:
            return "options", self._withhold(self._shown, ())
        if type(value) is torch.Size:
            return "sequence", self._class(torch.Size), tuple(map(self._size, value))
        return _opaque(value, label) if callable(value) else super()._composite(value, label)

    def _size(self, value: int) -> Blueprint:
        if not 1 < value <= _MAX_SYMBOLIC_INT or FIXED_NUMBERS in self._revealed:
            return constant(value)
        self.has_symbolic_numbers = True
        # Graphs take tensors only, so an empty one carries the number in its shape.
        self.inputs.append(torch.empty((value, 0), device="cpu"))
        return "size", len(self.inputs) - 1

    def _withhold(self, options: dict[Any, Any], path: Path) -> Blueprint:
        pairs = []
        for key, value in options.items():
            here = (*path, repr(key))
            blueprint: Blueprint
            if isinstance(value, Inline):
                blueprint = value.blueprint
            elif type(value) is dict and here in self._revealed:
                blueprint = "dict", self._class(dict), self._withhold(value, here), ()
            elif here in self._revealed or (is_constant(value) and type(value) not in (int, float, str)):
                # `is None` and `is True` cannot be intercepted, so such values are always in the key.
                blueprint = self.describe(value, "the option " + "/".join(here).replace("'", ""))
            else:
                blueprint = "withheld", here, type(value).__name__
            pairs.append((constant(key), blueprint))
        return tuple(pairs)


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    return type(tensor) in PLAIN_TENSORS and tensor.layout is torch.strided and not tensor.is_nested


def _is_plain_object(value: Any) -> bool:
    cls = type(value)
    is_data = not is_library(cls.__module__) or cls.__module__.startswith("einops.")
    is_python = cls.__new__ is object.__new__ and not isinstance(value, torch.nn.Module)
    return cls is types.SimpleNamespace or (is_data and is_python)


def _opaque(value: Any, label: str) -> Blueprint:
    return "opaque", label, type(value).__name__
