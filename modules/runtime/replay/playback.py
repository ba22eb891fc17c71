"""A tape during one run: the tensors hoisted out of its steps, and its CUDA graph. Nothing outlives the run."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...engines.kernels.derived import crossing
from .. import status
from . import cuda_graph
from .recording import Recording
from .rewrites import Stages
from .tape import Values


class Playback:
    """The first call shows the inputs. The second shows which of them stay the same, and hoists what follows."""

    def __init__(
        self, recording: Recording, weights: Sequence[Tensor], spare_bytes: Callable[[torch.device], int]
    ) -> None:
        self.form = "plain"  # Or "hoisted", or "graph": how the last call ran.
        self.graph_obstacle = recording.graph_obstacle
        self._recording = recording
        self._tape = recording.tape
        self._weights = dict(enumerate(weights, self._tape.input_count))
        self._spare_bytes = spare_bytes
        self._inputs: Values | None = None  # Our copies, as of the last call that changed them.
        self._steady = frozenset(slot for slot in recording.plain.needs if slot < self._tape.input_count)
        self._may_hoist = True
        self._stages: Stages | None = None
        self._hoisted: Values = {}
        self._crossings: list[Tensor] = []
        self._sample: Tensor | None = None
        self._graph: cuda_graph.CudaGraph | None = None
        self._outputs: list[Tensor] = []

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        given = dict(enumerate(inputs))
        if self._inputs is None:
            self.remember(inputs)
            return self._recording.plain.run(self._weights | given)
        if self._notice_changes(given) or self._stages is None:
            self._prepare(given)
        assert self._stages is not None
        if self._graph is None:
            return self._stages.each.run(self._weights | self._hoisted | given)
        self._take(given, self._stages.each.needs - self._steady)
        self._graph.replay()
        return [output.clone() for output in self._outputs]  # The caller may hold them across the next call.

    def remember(self, inputs: Sequence[Tensor]) -> None:
        self._inputs = {slot: _laid_out_as(inputs[slot], _span(inputs[slot]).clone()) for slot in self._steady}

    def _notice_changes(self, given: Values) -> bool:
        """Of whatever the hoisted tensors came from. It is the one point at which a step waits for the card."""
        assert self._inputs is not None
        slots = sorted(self._steady)
        pairs = [(given[slot], self._inputs[slot]) for slot in slots]
        pairs += [] if self._sample is None else [(torch.cat(self._crossings), self._sample)]
        flags = [(now != before).any().to(self._recording.device) for now, before in pairs]
        changed = torch.stack(flags).tolist() if flags else []
        self._steady -= {slot for slot, has_changed in zip(slots, changed, strict=False) if has_changed}
        self._may_hoist &= not any(changed[len(slots) :])  # Weights that change once mid-run will change again.
        return any(changed)

    def _prepare(self, given: Values) -> None:
        assert self._inputs is not None
        self._graph, self._hoisted, self._outputs = None, {}, []
        recording, device = self._recording, self._recording.device
        has_room = self._spare_bytes(device) >= recording.allowance + recording.peak_bytes
        graph_bytes = recording.peak_bytes if has_room and recording.graph_obstacle is None else 0
        stages = recording.stages(
            self._steady, recording.allowance - graph_bytes if has_room and self._may_hoist else 0
        )
        self._stages, self._steady = stages, self._steady & stages.once.needs
        self._take(given, stages.each.needs)
        self._hoisted = dict(zip(stages.once.outputs, stages.once.run(self._weights | self._inputs), strict=True))
        self._crossings = [_bits(crossing(self._weights[slot])) for slot in stages.once.needs if slot in self._weights]
        self._sample = torch.cat(self._crossings) if self._crossings else None
        self.form = "hoisted"
        slots = {*stages.each.outputs, *(slot for step in stages.each.steps for slot in step.reads)}
        if recording.graph_obstacle is not None:
            self.graph_obstacle = recording.graph_obstacle
        elif not has_room:
            self.graph_obstacle = "too little memory is free"
        elif any(self._tape.devices[slot] != device and self._tape.sizes[slot] for slot in slots):
            self.graph_obstacle = "a part of each step runs on the CPU"
        else:
            self.form = "graph"
            self._record_graph(stages)

    def _record_graph(self, stages: Stages) -> None:
        assert self._inputs is not None
        values = self._weights | self._hoisted | self._inputs
        outputs = self._outputs = [
            torch.empty_like(form, device=self._recording.device) for form in self._recording.outputs
        ]

        def work() -> None:
            for output, result in zip(outputs, stages.each.run(values), strict=True):
                output.copy_(result)

        self._graph = cuda_graph.CudaGraph(work, self._recording.device)
        status.count("plans")

    def _take(self, given: Values, slots: set[int]) -> None:
        assert self._inputs is not None
        for slot in self._inputs.keys() & slots:
            _span(self._inputs[slot]).copy_(_span(given[slot]))


def _bits(tensor: Tensor) -> Tensor:
    """8-bit floats cannot be joined with wider ones, but integers can."""
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def _span(tensor: Tensor) -> Tensor:
    """Its memory from the first element to the last. A copy must keep the strides, which the tape's views rely on."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([length if tensor.numel() else 0], [1])


def _laid_out_as(tensor: Tensor, span: Tensor) -> Tensor:
    return span.as_strided(tensor.shape, tensor.stride())
