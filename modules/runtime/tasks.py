"""What a child process does: compile a program, time it on made-up inputs of the real sizes, or run it."""

from __future__ import annotations

import contextlib
import importlib
import math
from typing import Any

import torch

from ..engines import ENGINES
from ..engines.interface import Engine, OutsideGuards, Runner, Shapes, made_up
from ..engines.kernels.choice import device_seconds
from ..graph.program import Program
from . import exchange
from .status import describe_error
from .worker import decode_files, encode_files

_TIMED_CALLS = 5
_HOPELESS = 1.5
_runners: dict[str, Runner] = {}
_new_plans: list[None] = []


def answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        torch.set_num_threads(request["threads"])
        engine, program = ENGINES[request["engine"]], request["program"] and Program.from_json(request["program"])
        for library in program.libraries if program else ():
            importlib.import_module(library)
        if request["task"] == "build":
            return {"result": encode_files(engine.build(program, request["shapes"]))}
        if request["task"] == "run":
            return {"result": _run(engine, program, request["digest"], request["inputs"], request["outputs"])}
        runner = engine.load(program, decode_files(request["files"]), lambda: None)
        try:
            to_beat = math.inf if request["to_beat"] is None else request["to_beat"]
            return {"result": _measure(runner, program, request["shapes"], to_beat)}
        finally:
            engine.release()
    except Exception as error:
        return {"error": describe_error(error)}


@torch.inference_mode()
def _run(engine: Engine, program: Program, digest: str, inputs: Any, outputs: str | None) -> dict[str, Any]:
    """Without a place for `outputs`, `inputs` are only shapes."""
    if digest not in _runners:
        _runners[digest] = engine.load(program, {}, lambda: _new_plans.append(None))
    _new_plans.clear()
    parcel = None
    with contextlib.suppress(OutsideGuards):
        if outputs is None:
            _runners[digest](made_up(program, inputs))
        else:
            *tensors, noise = exchange.get(inputs)
            torch.set_rng_state(noise.clone())
            parcel = exchange.put([*_runners[digest](tensors), torch.get_rng_state()], outputs)
    return {"outputs": parcel, "plans": len(_new_plans)}


@torch.inference_mode()
def _measure(runner: Runner, program: Program, shapes: Shapes, to_beat: float) -> float | None:
    inputs = made_up(program, shapes)
    try:
        runner(inputs)
    except OutsideGuards:
        return None
    best = math.inf
    for _ in range(_TIMED_CALLS):
        best = min(best, device_seconds(lambda: runner(inputs), program.device))
        if best > to_beat * _HOPELESS:
            break
    return best
