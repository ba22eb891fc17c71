"""Gives a program whose matrix products may round more coarsely. It needs no new capture."""

from __future__ import annotations

import dataclasses

from .ops import NAMES
from .program import Program
from .values import Json

_CPU_OPERATORS = {f"slipstream.{name}.default" for name in NAMES}
# fp16 accumulation is all that `fast` can add on a GPU.
_GPU_DTYPES = {"fast": {"float16"}, "8bit": {"float16", "bfloat16", "float32"}}


def lowered(program: Program, precision: str) -> Program | None:
    """None if the program has nothing that could run so."""
    weight_types = {spec.dtype for spec in program.inputs if spec.is_weight}
    on_gpu = program.device.type == "cuda" and bool(weight_types & _GPU_DTYPES[precision])
    steps = [_step(name, args, kwargs, precision, on_gpu) for name, args, kwargs in program.steps]
    return None if steps == program.steps else dataclasses.replace(program, steps=steps)


def is_lowered(program: Program) -> bool:
    return any(name in _CPU_OPERATORS and kwargs["dict"] for name, _, kwargs in program.steps)


def _step(name: str, args: Json, kwargs: Json, precision: str, on_gpu: bool) -> Json:
    if on_gpu and name == "aten.linear.default" and not kwargs["dict"]:
        name, args = "slipstream.linear.default", {"tuple": [*[*args["tuple"], None][:3], "none", None]}
    return [name, args, {"dict": [["precision", precision]]} if name in _CPU_OPERATORS else kwargs]
