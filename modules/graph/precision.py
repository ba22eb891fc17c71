"""Gives a program whose matrix products may round more coarsely. It needs no new capture."""

from __future__ import annotations

import dataclasses

from .ops import NAMES
from .program import Program
from .values import Json

_OURS = {f"slipstream.{name}.default" for name in NAMES}
_HALF = {"float16", "bfloat16"}
# fp16 accumulation is all that `fast` can add on a GPU.
_GPU_DTYPES = {"fast": {"float16"}, "8bit": {*_HALF, "float32"}}


def lowered(program: Program, precision: str) -> Program | None:
    """None if the program has nothing that could run so."""
    if program.device.type == "cuda":
        weights = [
            i for i, spec in enumerate(program.inputs) if spec.is_weight and spec.dtype in _GPU_DTYPES[precision]
        ]
        steps = [_for_gpu(step, weights, precision) for step in program.steps]
    elif any(spec.dtype in _HALF for spec in program.inputs):
        return None
    else:
        steps = [[name, args, _at(precision) if name in _OURS else kwargs] for name, args, kwargs in program.steps]
    return None if steps == program.steps else dataclasses.replace(program, steps=steps)


def is_lowered(program: Program) -> bool:
    return any(name in _OURS and kwargs["dict"] for name, _, kwargs in program.steps)


def _for_gpu(step: Json, weights: list[int], precision: str) -> Json:
    """A weight that the program itself makes, such as a joined one, would be rounded again at each call."""
    name, args, kwargs = step
    if name != "aten.linear.default" or kwargs["dict"] or args["tuple"][1]["ref"] not in weights:
        return step
    return ["slipstream.linear.default", {"tuple": [*[*args["tuple"], None][:3], "none", None]}, _at(precision)]


def _at(precision: str) -> Json:
    return {"dict": [["precision", precision]]}
