"""What every engine offers."""

from __future__ import annotations

import math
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
    is_selectable = True  # By name. `auto` may choose any engine.
    suits_cuda_graphs = True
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


def made_up(program: Program, shapes: Shapes) -> list[torch.Tensor]:
    inputs = []
    for spec, shape in zip(program.inputs, shapes, strict=True):
        tensor = torch.empty(
            shape, dtype=getattr(torch, spec.dtype), device=spec.device, memory_format=spec.memory_format
        )
        # Values of a real model's size, because the attention kernel's path depends on them.
        spread = math.prod(shape[1:]) ** -0.5 if spec.is_weight and tensor.numel() else 1.0
        tensor.copy_(torch.randn(shape, device=spec.device) * (spread if tensor.is_floating_point() else 0))
        inputs.append(torch.nn.Parameter(tensor, requires_grad=False) if spec.is_weight else tensor)
    return inputs
