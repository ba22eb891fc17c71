"""What the child process does: compile a program, or time it on made-up inputs of the real sizes."""

from __future__ import annotations

import importlib
import math
from typing import Any

import torch

from ..engines import ENGINES
from ..engines.interface import OutsideGuards, Runner, Shapes
from ..graph.program import Program
from .check import seconds_for
from .status import describe_error
from .worker import decode_files, encode_files

_TIMED_CALLS = 5
_HOPELESS = 1.5


def answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        torch.set_num_threads(request["threads"])
        engine, program = ENGINES[request["engine"]], Program.from_json(request["program"])
        for library in program.libraries:
            importlib.import_module(library)
        if request["task"] == "build":
            return {"result": encode_files(engine.build(program, request["shapes"]))}
        runner = engine.load(program, decode_files(request["files"]), lambda: None)
        try:
            to_beat = math.inf if request["to_beat"] is None else request["to_beat"]
            return {"result": _measure(runner, program, request["shapes"], to_beat)}
        finally:
            engine.release()
    except Exception as error:
        return {"error": describe_error(error)}


@torch.inference_mode()
def _measure(runner: Runner, program: Program, shapes: Shapes, to_beat: float) -> float | None:
    inputs = []
    for spec, shape in zip(program.inputs, shapes, strict=True):
        tensor = torch.empty(
            shape, dtype=getattr(torch, spec.dtype), device=spec.device, memory_format=spec.memory_format
        )
        # Values of a real model's size, because the attention kernel's path depends on them.
        spread = math.prod(shape[1:]) ** -0.5 if spec.is_weight and tensor.numel() else 1.0
        tensor.copy_(torch.randn(shape, device=spec.device) * (spread if tensor.is_floating_point() else 0))
        inputs.append(torch.nn.Parameter(tensor, requires_grad=False) if spec.is_weight else tensor)
    try:
        runner(inputs)
    except OutsideGuards:
        return None
    best = math.inf
    for _ in range(_TIMED_CALLS):
        best = min(best, seconds_for(lambda: runner(inputs), program.device))
        if best > to_beat * _HOPELESS:
            break
    return best
