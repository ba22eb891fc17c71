"""A whole call's arguments: their key, their tensors, and what the call writes into their lists and dicts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...graph.blueprint import is_plain_tensor
from ...graph.errors import Uncapturable
from ...graph.fingerprint import is_constant
from ...graph.values import Json, decode, encode
from ..run import Host


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], host: Host) -> None:
        self.tensors: list[Tensor] = []
        self._host = host
        self._indices: dict[int, int] = {}
        self._containers: list[tuple[Any, Any]] = []  # Each with a copy of what it held before the call.
        self.key = self._describe(args), tuple((name, self._describe(value, name)) for name, value in kwargs.items())

    def effects(self, result: Any) -> tuple[Json, list[Tensor]]:
        """After the call: its result and its writes, and the new tensors that they point at."""
        outputs: list[Tensor] = []
        pointers = {identity: ["input", index] for identity, index in self._indices.items()}

        def reference(value: Any) -> Json | None:
            if isinstance(value, Tensor) and id(value) not in pointers:
                pointers[id(value)] = ["output", len(outputs)]
                outputs.append(value)
            return pointers.get(id(value))

        writes = {
            index: change for index, pair in enumerate(self._containers) if (change := _change(*pair)) is not None
        }
        return encode([result, writes], reference), outputs

    def outcome(self, effects: Json, outputs: Sequence[Tensor]) -> tuple[Any, Callable[[], None]]:
        """The result of a replay, and a function that makes its writes."""
        result, writes = decode(
            effects, lambda pointer: (self.tensors if pointer[0] == "input" else outputs)[pointer[1]]
        )

        def write() -> None:
            for index, change in writes.items():
                container = self._containers[index][0]
                if isinstance(container, dict):
                    container.update(change)
                else:
                    container[:] = change

        return result, write

    def _describe(self, value: Any, name: Any = None) -> Any:
        cls = type(value)
        if isinstance(value, Tensor) and is_plain_tensor(value):
            index = self._indices.setdefault(id(value), len(self.tensors))
            if index == len(self.tensors):
                self.tensors.append(value)
            return index, value.shape, value.stride(), value.dtype, value.device
        if is_constant(value):
            return cls, value
        if cls in (list, dict):
            self._containers.append((value, cls(value)))
        if cls is dict and all(map(is_constant, value)):
            shown = self._host.options_for_replay(value) if name == self._host.options_name else value
            return cls, tuple((key, self._describe(item)) for key, item in shown.items())
        if cls is list or isinstance(value, tuple):
            return cls, tuple(map(self._describe, value))
        raise Uncapturable("a patch runs inside it" if callable(value) else f"it is given a {cls.__name__}")


def _change(now: Any, before: Any) -> Any:
    if isinstance(now, list):
        return None if list(map(id, now)) == list(map(id, before)) else now
    if before.keys() - now.keys():
        raise Uncapturable("it takes entries out of an argument")
    return {key: value for key, value in now.items() if key not in before or value is not before[key]} or None
