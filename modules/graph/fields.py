"""An ordinary object's state as a mapping, whether it lies in `__dict__` or in slots."""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping
from typing import Any


class Fields(Mapping[str, Any]):
    def __init__(self, instance: Any) -> None:
        self._instance = instance
        self._dict: dict[str, Any] = getattr(instance, "__dict__", {})
        self._slots = {
            name: member
            for base in type(instance).__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
        }

    def __getitem__(self, name: str) -> Any:
        try:
            return self._slots[name].__get__(self._instance) if name in self._slots else self._dict[name]
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._slots:
            self._slots[name].__set__(self._instance, value)
        else:
            self._dict[name] = value

    def __iter__(self) -> Iterator[str]:
        return iter([*self._dict, *(name for name in self._slots if name in self)])

    def __len__(self) -> int:
        return len(list(iter(self)))
