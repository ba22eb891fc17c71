"""A child process in which an engine that can crash runs its programs. They are pure, so a call can be repeated."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from ..engines.interface import OutsideGuards, Shapes
from ..graph.program import Program
from . import exchange, status
from .worker import Worker, WorkerError, WorkerTimeout


class Resident:
    def __init__(self) -> None:
        self._worker = Worker(is_urgent=True)
        self._files: list[int] = []  # For inputs and for outputs.
        self._lock = threading.Lock()

    def run(self, engine: str, program: Program, tensors: Sequence[Tensor]) -> list[Tensor]:
        with self._lock:
            self._files = self._files or [os.memfd_create("slipstream") for _ in range(2)]
            inputs, outputs = (f"/proc/{os.getpid()}/fd/{file}" for file in self._files)
            noise = torch.get_rng_state()  # It goes along, so that random operators follow torch's seed.
            parcel = exchange.put([*tensors, noise], inputs)
            try:
                answer = self._worker.run(engine, program, parcel, outputs)
            except WorkerTimeout:
                raise
            except WorkerError:  # The next process starts afresh.
                answer = self._worker.run(engine, program, parcel, outputs)
            status.count("plans", answer["plans"])
            if answer["outputs"] is None:
                raise OutsideGuards
            *results, noise_after = (tensor.clone() for tensor in exchange.get(answer["outputs"]))
            if not noise_after.equal(noise):
                torch.set_rng_state(noise_after)
            return results

    def prepare(self, engine: str, program: Program, shapes: Shapes) -> None:
        """Starts the process and builds for these sizes, so that no run has to wait for that."""
        with self._lock:
            status.count("plans", self._worker.run(engine, program, shapes, None)["plans"])

    def release(self) -> None:
        """Ending the process is the only way to get all its memory back."""
        with self._lock:
            self._worker.stop()
            exchange.release()
            while self._files:
                os.close(self._files.pop())


def is_needed(crashes: bool, device: torch.device) -> bool:
    """A GPU's tensors would have to go through the CPU's memory."""
    return crashes and device.type == "cpu" and hasattr(os, "memfd_create")


resident = Resident()
