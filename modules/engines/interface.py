"""What every engine offers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ..graph.program import Program

Shapes = tuple[tuple[int, ...], ...]
Files = dict[str, bytes]


class OutsideGuards(Exception):
    """The engine's code for this program does not cover these sizes."""


# Takes a program's inputs, each in the layout that the program names, and gives its outputs.
Runner = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]


class Engine:
    name: str
    can_crash = False  # While it runs a program, and so take its process down.
    repair = "Reinstall torch"  # The advice for an engine that is installed but fails on any graph.

    def missing(self, device_type: str) -> str | None:
        """Why the engine cannot run, with the fix. Imports nothing heavy."""
        return None

    def has_work(self, program: Program) -> bool:
        """False if the engine would only hand each step back to torch."""
        return True

    def version(self, program: Program) -> str:
        """What, besides the program and torch, decides the engine's code and speed."""
        return ""

    # Whether `build` makes files. It takes seconds, so it runs in the worker process.
    builds_files = False

    def build(self, program: Program, shapes: Shapes) -> Files:
        return {}

    def load(self, program: Program, files: Files, on_plan: Callable[[], None]) -> Runner:
        """`on_plan` is called for each per-shape build."""
        raise NotImplementedError

    def release(self) -> None:
        """Free the memory that can be rebuilt."""
