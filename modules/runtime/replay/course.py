"""One way through a model, for one form of call: its tape, and all that must still hold for the tape to be right."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...engines import ENGINES
from ...graph import reads
from ...graph.errors import Uncapturable
from ...graph.fingerprint import is_library
from ..run import Run
from ..tally import Use
from . import cuda_graph
from .arguments import Arguments
from .recorder import Recorder
from .rewrites import Stages, staged, tidied
from .tape import Routine, Tape

# Of the weights and the activations. With the copies of the inputs, the peak stays within 1.15 times stock's.
_MEMORY_SHARE = 0.12
_MIN_ALLOWANCE = 256 << 20
# These read a tensor's values without going through torch's dispatcher.
_PEEKS = frozenset({"tolist", "numpy", "data_ptr", "__dlpack__"})


class Course:
    def __init__(self) -> None:
        self.tape: Tape | None = None
        self.refusal: str | None = None
        self.was_calm = False
        self.recordings = 0  # Since a tape last served a later run than its own.

    def record(self, call: Callable[[], Any], arguments: Arguments, weights: Sequence[Tensor], run: Run) -> Any:
        """Makes the call, and gives its result. Afterwards there is a tape or a refusal."""
        self.tape, self.recordings = None, self.recordings + 1
        recorder, before = Recorder(arguments.tensors, weights), run.tally.uses.copy()
        with reads.recording(lambda: recorder.is_in_step) as ran, recorder.listening():
            result = call()
        try:
            self._globals = reads.Globals.now(reads.reads_of(_hosts_own(ran, run)))
            self.effects, outputs = arguments.effects(result)
            self._adopt(tidied(recorder.tape(outputs)), outputs, run.tally.uses - before, run)
        except Uncapturable as obstacle:
            self.tape, self.refusal = None, str(obstacle)
        return result

    def is_current(self, run: Run) -> bool:
        return (
            self.tape is not None
            and self._globals.hold()
            and all(
                variant.failure is None and variant.globals.hold() and run.engine_for(variant.executable) == engine
                for variant, engine in self._engines.items()
            )
        )

    def stages(self, steady_inputs: frozenset[int], max_bytes: int) -> Stages:
        assert self.tape is not None
        if (steady_inputs, max_bytes) not in self._stages:
            self._stages[steady_inputs, max_bytes] = staged(self.tape, steady_inputs, max_bytes)
        return self._stages[steady_inputs, max_bytes]

    def _adopt(self, tape: Tape, outputs: list[Tensor], uses: collections.Counter[Use], run: Run) -> None:
        self.plain = Routine(tape.steps, tape.outputs)
        weights = [slot for slot in self.plain.needs if slot >= tape.input_count]
        if not outputs or any(tape.devices[slot] != outputs[0].device for slot in weights):
            raise Uncapturable("some of its weights are offloaded")
        self.tape, self.device, self.uses, self.reasons = tape, outputs[0].device, uses, dict(run.tally.reasons)
        self.outputs = [torch.empty_like(output, device="meta") for output in outputs]
        self.checked_forms: set[str] = set()
        self.peak_bytes = self.plain.peak_bytes(tape)
        needed = self.peak_bytes + sum(tape.sizes[slot] for slot in weights)
        self.allowance = max(_MIN_ALLOWANCE, int(_MEMORY_SHARE * needed))
        variants: set[Any] = {use.variant for use in uses} - {None}
        self._engines = {variant: run.engine_for(variant.executable) for variant in variants}
        self._stages: dict[Any, Stages] = {}
        self.graph_obstacle = self._graph_obstacle()

    def _graph_obstacle(self) -> str | None:
        if not cuda_graph.is_possible(self.device):
            return ""
        if self.peak_bytes > self.allowance:
            return "its tensors are so large that a graph would cost memory and save no time"
        if any(variant.precision == "8bit" for variant in self._engines):
            return "rounding to 8 bits looks at the values"
        unsuited = [name for name in self._engines.values() if not ENGINES[name].suits_cuda_graphs]
        return f"{unsuited[0]} cannot be recorded" if unsuited else None


def _hosts_own(ran: dict[Any, dict[str, Any]], run: Run) -> dict[Any, dict[str, Any]]:
    """The model's code among all that ran. Anybody else's may count steps, or keep any other state."""
    found = {}
    for code, namespace in ran.items():
        name = namespace.get("__name__") or ""
        if is_library(name) or code.co_filename.startswith("<"):
            found[code] = namespace
        elif not name.startswith(run.host.bookkeeping_modules):
            if not name.startswith(run.host.model_modules):
                raise Uncapturable(f"{code.co_name}, which is another pack's code, runs inside it")
            if unkeyed := _PEEKS.intersection(code.co_names) | run.host.unkeyed_options.intersection(code.co_consts):
                raise Uncapturable(f"{code.co_name} reads {min(unkeyed)}")
            found[code] = namespace
    return found
