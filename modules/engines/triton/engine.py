"""The `aten` engine with our Triton kernels in it. `auto` uses it where its trial shows a gain."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable

import torch

from ...graph.program import Program
from ..aten import runner_for
from ..interface import Engine, Files, Runner, Shapes, made_up
from .rewrites import rewrite


class Triton(Engine):
    name = "triton"
    is_selectable = False
    builds_files = True
    repair = "Give Triton a C compiler and Python's headers"

    def missing(self, device_type: str) -> str | None:
        if device_type != "cuda":
            return "Slipstream's Triton kernels are for GPUs only."
        return triton_is_missing("These kernels need Triton.")

    def has_work(self, program: Program) -> bool:
        return any(spec.dtype in ("float16", "bfloat16") for spec in program.inputs) and rewrite(program.to_graph())

    def version(self, program: Program) -> str:
        return triton_version()

    def build(self, program: Program, shapes: Shapes) -> Files:
        """One call leaves the kernels in Triton's own cache, from which the server loads them."""
        with torch.inference_mode():
            for output in self.load(program, {}, lambda: None)(made_up(program, shapes)):
                output.cpu()  # A faulty kernel must fail here, in the child process.
        return {}

    def load(self, program: Program, files: Files, on_plan: Callable[[], None]) -> Runner:
        from .operators import OPERATORS

        graph = program.to_graph()
        rewrite(graph)
        for node in graph.nodes:
            node.target = OPERATORS.get(node.target, node.target)
        return runner_for(graph, program.device)


def triton_is_missing(need: str) -> str | None:
    package = "triton-windows" if sys.platform == "win32" else "triton"
    return None if importlib.util.find_spec("triton") else f"{need} Install it with: pip install {package}"


@functools.cache
def triton_version() -> str:
    names = importlib.metadata.packages_distributions().get("triton", [])
    return " ".join(map(importlib.metadata.version, names))
