"""A tape of one form of call, with all that must still hold for it to be right."""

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
from ...graph.reads import Ran
from ..run import Host, Run
from ..tally import Use
from . import cuda_graph
from .arguments import Arguments
from .recorder import Recorder
from .rewrites import Stages, staged, tidied
from .tape import Routine

# Of the weights and the activations. It leaves room for the copies of the inputs within 1.15 times stock's peak.
_MEMORY_SHARE = 0.12
_MIN_ALLOWANCE = 256 << 20
# These read a tensor's values without going through torch's dispatcher.
_PEEKS = frozenset({"tolist", "numpy", "data_ptr", "__dlpack__"})


def record(
    call: Callable[[], Any], arguments: Arguments, weights: Sequence[Tensor], run: Run
) -> tuple[Any, Recording | str]:
    """Makes the call. Gives its result, and its recording or the reason why there is none."""
    recorder, before = Recorder(arguments.tensors, weights), run.tally.uses.copy()
    with reads.recording(lambda: recorder.is_in_step) as ran, recorder.listening():
        result = call()
    try:
        return result, Recording(recorder, ran, arguments.effects(result), run.tally.uses - before, run)
    except Uncapturable as obstacle:
        return result, str(obstacle)


class Recording:
    def __init__(
        self, recorder: Recorder, ran: Ran, effects: tuple[Any, list[Tensor]], uses: collections.Counter[Use], run: Run
    ) -> None:
        self._globals = reads.Globals.now(reads.reads_of(_hosts_own(ran, run.host)))
        self.effects, outputs = effects
        self.tape = tidied(recorder.tape(outputs))
        self.plain = Routine(self.tape.steps, self.tape.outputs)
        weights = [slot for slot in self.plain.needs if slot >= self.tape.input_count]
        if not outputs or any(self.tape.devices[slot] != outputs[0].device for slot in weights):
            raise Uncapturable("some of its weights are offloaded")
        self.device = outputs[0].device
        self.outputs = [torch.empty_like(output, device="meta") for output in outputs]
        self.uses, self.reasons = uses, dict(run.tally.reasons)
        variants: set[Any] = {use.variant for use in uses} - {None}
        self._engines = {variant: run.engine_for(variant.executable) for variant in variants}
        self.peak_bytes = self.plain.peak_bytes(self.tape)
        needed = self.peak_bytes + sum(self.tape.sizes[slot] for slot in weights)
        self.allowance = max(_MIN_ALLOWANCE, int(_MEMORY_SHARE * needed))
        self.graph_obstacle = self._graph_obstacle()
        self.checked_forms: set[str] = set()
        self._stages: dict[Any, Stages] = {}

    def is_current(self, run: Run) -> bool:
        return self._globals.hold() and all(
            variant.failure is None and variant.globals.hold() and run.engine_for(variant.executable) == engine
            for variant, engine in self._engines.items()
        )

    def stages(self, steady_inputs: frozenset[int], max_bytes: int) -> Stages:
        if (steady_inputs, max_bytes) not in self._stages:
            self._stages[steady_inputs, max_bytes] = staged(self.tape, steady_inputs, max_bytes)
        return self._stages[steady_inputs, max_bytes]

    def _graph_obstacle(self) -> str | None:
        """Empty where nobody would expect a CUDA graph, so that the node says nothing of it."""
        if not cuda_graph.is_possible(self.device):
            return ""
        if self.peak_bytes > self.allowance:
            return "its tensors are so large that a graph would cost too much memory"
        if any(variant.precision == "8bit" for variant in self._engines):
            return "rounding to 8 bits looks at the values"
        unsuited = [name for name in self._engines.values() if not ENGINES[name].suits_cuda_graphs]
        return f"{unsuited[0]} cannot be recorded" if unsuited else None


def _hosts_own(ran: Ran, host: Host) -> Ran:
    """The model's code among all that ran. Anybody else's may count steps, or keep any other state."""
    found = []
    for code, namespace in ran:
        name = namespace.get("__name__") or ""
        if is_library(name) or code.co_filename.startswith("<"):
            found.append((code, namespace))
        elif not name.startswith(host.bookkeeping_modules):
            if not name.startswith(host.model_modules):
                raise Uncapturable(f"{code.co_name}, which is another pack's code, runs inside it")
            if unkeyed := _PEEKS.intersection(code.co_names) | host.unkeyed_options.intersection(code.co_consts):
                raise Uncapturable(f"{code.co_name} reads {min(unkeyed)}")
            found.append((code, namespace))
    return found
