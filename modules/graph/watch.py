"""A per-call test, in microseconds, that the Python state behind a key is still the same."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any


class Watch:
    """Remembers which objects sat in which containers. Comparison is by identity only."""

    def __init__(self) -> None:
        self._owners: list[Any] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._objects: list[Any] = []
        self._names: list[str] = []
        self._attributes: list[Any] = []
        self._containers: list[Any] = []
        self._members: list[tuple[Any, ...]] = []
        self._included: dict[int, Watch] = {}

    def entry(self, owner: Any, key: Any) -> None:
        self._owners.append(owner)
        self._keys.append(key)
        self._values.append(owner[key])

    def members(self, container: Iterable[Any]) -> None:
        """Watch a mapping's keys, or a set's elements."""
        self._containers.append(container)
        self._members.append(tuple(container))

    def mapping(self, mapping: Mapping[Any, Any]) -> None:
        self.members(mapping)
        for key in mapping:
            self.entry(mapping, key)

    def sequence(self, items: list[Any]) -> None:
        self.mapping(_Indexed(items))

    def attribute(self, owner: Any, name: str) -> None:
        """For one that may live in no dict, such as a cell's contents."""
        self._objects.append(owner)
        self._names.append(name)
        self._attributes.append(getattr(owner, name))

    def include(self, other: Watch) -> None:
        """`other` must be complete. What several watches share is tested once."""
        self._included |= {id(other): other, **other._included}

    def holds(self) -> bool:
        try:
            return all(map(Watch._own_part_holds, (self, *self._included.values())))
        except (LookupError, AttributeError, ValueError):  # ValueError: a closure cell was emptied.
            return False

    def _own_part_holds(self) -> bool:
        return (
            all(map(operator.is_, map(operator.getitem, self._owners, self._keys), self._values))
            and all(map(operator.is_, map(getattr, self._objects, self._names), self._attributes))
            and list(map(tuple, self._containers)) == self._members
        )


class _Indexed(Mapping[int, Any]):
    def __init__(self, items: list[Any]) -> None:
        self._items = items

    def __getitem__(self, index: int) -> Any:
        return self._items[index]

    def __iter__(self) -> Any:
        return iter(range(len(self._items)))

    def __len__(self) -> int:
        return len(self._items)
