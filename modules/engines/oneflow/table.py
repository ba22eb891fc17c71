"""The table from torch operators to OneFlow's. An operator that is not here runs in torch.

Each entry gets the call's arguments by their schema names, the first also as `x`, and `result`,
which has the output's shape. A condition sees torch tensors without data; a builder, OneFlow's.
A condition must be strict: a plan that fails to build ends OneFlow's work for the process.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Builder = Callable[[Any], Any]


@dataclass(frozen=True)
class Lowering:
    build: Builder
    applies: Callable[[Any], bool]


LOWERINGS: dict[str, Lowering] = {}


def lower(names: str, build: Builder, when: Callable[[Any], bool] = lambda a: True) -> None:
    for name in names.split():
        LOWERINGS[name if "::" in name else f"aten::{name}"] = Lowering(build, when)


def axis_of(a: Any, axis: int) -> int:
    return axis % len(a.x.shape)
