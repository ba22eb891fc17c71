"""Tells an engine that is broken from one that failed on a single graph, so that it is not tried again and again."""

from __future__ import annotations

import torch

from ..engines import ENGINES
from ..graph.program import Input, Program
from . import status
from .worker import Worker, WorkerError

_SHAPES = ((2, 128, 256),)
# x * silu(x), for which every engine has code of its own.
_GATED_UNIT = [
    ["aten.silu.default", {"tuple": [{"ref": 0}]}, {"dict": []}],
    ["aten.mul.Tensor", {"tuple": [{"ref": 0}, {"ref": 1}]}, {"dict": []}],
]
_sound: set[str] = set()


def is_sound(name: str, device: torch.device, worker: Worker) -> bool:
    """Whether the engine can build and run a trivial graph. It is asked once."""
    if name not in _sound and name not in status.broken_engines:
        dtype = "float32" if device.type == "cpu" else "float16"
        inputs = [Input(["s0", "s1", "s2"], dtype, str(device), is_weight=False, channels_last=False)]
        program = Program(inputs, _GATED_UNIT, {"tuple": [{"ref": 2}]})
        try:
            files = worker.build(name, program, _SHAPES) if ENGINES[name].builds_files else {}
            worker.measure(name, program, _SHAPES, files, to_beat=0)
            _sound.add(name)
        except WorkerError as error:
            advice = f"{ENGINES[name].repair}, and restart ComfyUI."
            status.broken_engines[name] = f"{name} does not work here, so aten runs in its place ({error}). {advice}"
    return name in _sound
