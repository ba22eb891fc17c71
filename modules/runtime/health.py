"""Tells an engine that is broken from one that failed on a single graph, so that it is not tried again and again."""

from __future__ import annotations

import torch

from ..engines import ENGINES
from ..graph.program import Input, Program
from . import status
from .worker import Worker, WorkerError

_SHAPES = ((256, 256),)
_sound: set[str] = set()


def is_sound(name: str, device: torch.device, worker: Worker) -> bool:
    """Whether the engine can build and run a trivial graph. It is asked once."""
    if name not in _sound and name not in status.broken_engines:
        inputs = [Input(["s0", "s1"], "float32", str(device), is_weight=False, channels_last=False)]
        program = Program(
            inputs, [["aten.silu.default", {"tuple": [{"ref": 0}]}, {"dict": []}]], {"tuple": [{"ref": 1}]}
        )
        try:
            files = worker.build(name, program, _SHAPES) if ENGINES[name].builds_files else {}
            worker.measure(name, program, _SHAPES, files, to_beat=0)
            _sound.add(name)
        except WorkerError as error:
            advice = f"{ENGINES[name].repair}, and restart ComfyUI."
            status.broken_engines[name] = f"{name} does not work here, so aten runs in its place ({error}). {advice}"
    return name in _sound
