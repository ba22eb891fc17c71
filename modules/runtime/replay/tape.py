"""A recorded call: a flat list of steps over numbered tensors. It holds no input and no weight."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...engines.bindings import direct

Values = dict[int, Tensor]


class Slot(int):
    """Stands for a tensor among a step's arguments."""


class Slots(tuple[Any, ...]):
    """A list argument with a `Slot` in it."""


@dataclass(frozen=True)
class Step:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: tuple[int, ...]
    writes: tuple[int, ...]  # Those of `reads` that it changes in place.
    results: tuple[int | None, ...]  # None for one that is no tensor, or has its number already.

    @functools.cached_property
    def made(self) -> list[int]:
        return [slot for slot in self.results if slot is not None]

    @functools.cached_property
    def changes(self) -> list[int]:
        return [*self.writes, *self.made]


@dataclass(frozen=True)
class Tape:
    """The first tensors are the call's inputs, and then the weights. Together they are the leaves."""

    steps: list[Step]
    outputs: list[int]
    input_count: int
    leaf_count: int
    owners: list[int]  # For each tensor, the first that lies in the same memory.
    sizes: list[int]  # The bytes of that memory.
    devices: list[torch.device]


class _Call(NamedTuple):
    step: Step
    function: Callable[..., Any]
    places: list[tuple[int, Slot]] | None  # Of its tensors among the arguments. None if some lie deeper.
    drops: set[int]


class Routine:
    """Steps that are ready to run. Each tensor is dropped after its last use."""

    def __init__(self, steps: Sequence[Step], outputs: Sequence[int]) -> None:
        self.steps = steps
        self.outputs = outputs
        self._calls: list[_Call] = []
        wanted = set(outputs)
        for step in reversed(steps):
            places = [(index, slot) for index, slot in enumerate(step.args) if type(slot) is Slot]
            is_flat = len(places) == len(step.reads)
            drops = {*step.reads, *step.changes} - wanted
            self._calls.append(_Call(step, direct(step.function), places if is_flat else None, drops))
            wanted.update(step.reads)
        self._calls.reverse()
        self.needs = wanted - {slot for step in steps for slot in step.made}

    def run(self, given: Values) -> list[Tensor]:
        """Without a CUDA graph this loop is all the Python that a step has, so it is written for speed."""
        values: dict[Any, Any] = dict(given)
        for step, function, places, drops in self._calls:
            if places is None:
                args = _filled(step.args, values)
                made = function(*args, **dict(zip(step.kwargs, _filled(step.kwargs.values(), values), strict=True)))
            else:
                args = list(step.args)
                for index, source in places:
                    args[index] = values[source]
                made = function(*args, **step.kwargs)
            if type(made) is Tensor:
                values[step.results[0]] = made
            else:
                values.update(zip(step.results, listed(made), strict=True))
            values[None] = args = made = None  # type: ignore[assignment]
            for slot in drops:
                del values[slot]
        return [values[slot] for slot in self.outputs]

    def peak_bytes(self, tape: Tape) -> int:
        users: dict[int, int] = {}
        now = peak = 0
        for step, _, _, drops in self._calls:
            for slot in step.made:
                now += tape.sizes[slot] * (tape.owners[slot] == slot)
                users[tape.owners[slot]] = users.get(tape.owners[slot], 0) + 1
            peak = max(peak, now)
            for owner in (tape.owners[slot] for slot in drops - self.needs):
                users[owner] -= 1
                now -= tape.sizes[owner] * (users[owner] == 0 and owner not in self.needs and owner >= tape.leaf_count)
        return peak


def listed(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else (result,)


def _filled(arguments: Iterable[Any], values: Values) -> list[Any]:
    return [values[x] if type(x) is Slot else _filled(x, values) if type(x) is Slots else x for x in arguments]
