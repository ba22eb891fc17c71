"""The OneFlow engine. OneFlow cannot save a plan, so plans are built from the stored program, per shape."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import platform
import sys
from collections.abc import Callable

from ...graph.precision import is_lowered
from ...graph.program import Program
from ..interface import Engine, Files, Runner
from ..opaque import opaque

INSTALL = 'pip install oneflow==0.9.0 nvidia-cudnn-cu11==8.5.0.96 nvidia-cublas-cu11==11.10.3.66 "numpy<2"'
# OneFlow's CPU build has no half-precision matrix product.
DTYPES = {"cpu": ("float32",), "cuda": ("float32", "float16")}


class OneFlow(Engine):
    name = "oneflow"
    can_crash = True
    suits_cuda_graphs = False  # It has streams and threads of its own.
    repair = f"Repair it with: {INSTALL}"

    def missing(self, device_type: str) -> str | None:
        if importlib.util.find_spec("oneflow") is None:
            has_wheel = sys.version_info[:2] <= (3, 10) and (sys.platform, platform.machine()) == ("linux", "x86_64")
            where = "" if has_wheel else " It needs Python 3.10 on x86-64 Linux, which this is not."
            return f"OneFlow is not installed.{where} Install it with: {INSTALL}"
        if device_type not in DTYPES:
            return f"OneFlow runs on cpu and cuda, not on {device_type}. Choose the engine auto or aten."
        return None

    def has_work(self, program: Program) -> bool:
        dtypes = DTYPES.get(program.device.type, ())
        return not is_lowered(program) and any(spec.dtype in dtypes for spec in program.inputs)

    def version(self, program: Program) -> str:
        return _version()

    def load(self, program: Program, files: Files, on_plan: Callable[[], None]) -> Runner:
        from .plans import PlannedProgram

        return opaque(PlannedProgram(program, on_plan).__call__)

    def release(self) -> None:
        if (plans := sys.modules.get(f"{__package__}.plans")) is not None:
            plans.release()


@functools.cache
def _version() -> str:
    try:
        return importlib.metadata.version("oneflow")
    except importlib.metadata.PackageNotFoundError:  # A source build on PYTHONPATH.
        return ""
