"""One sampling run, or one call of a compiled module: its toggles, its host, and what it has used."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ..engines.kernels import derived, hardware
from ..graph.blueprint import Conventions, Structure
from . import status
from .background import Job, background
from .executable import Executable
from .library import Variant, library_in
from .settings import Settings, is_strict
from .tally import Tally


class Fallback(RuntimeError):
    """Raised in strict mode, where a region would otherwise have fallen back."""


class Host(Conventions):
    """What the runtime asks of the program around it. The defaults suit plain torch."""

    def cache_folder(self) -> Path | None:
        return None

    def poll(self) -> None:
        """Raises if the user has cancelled."""

    def recording(self) -> str | None:
        """Who is recording this thread's GPU work, if anyone. Nothing may be compiled, timed or kept meanwhile."""
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return "a CUDA graph is being recorded" if is_capturing else None

    def show_waiting(self, done: int) -> None:
        """Called before each wait for the compiler, with the number of waits so far."""

    @contextlib.contextmanager
    def weights(self, structure: Structure, inputs: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        """The tensors that stock would compute with, in the order of `structure.slots`."""
        yield structure.weights()


class Run:
    def __init__(self, settings: Settings, host: Host) -> None:
        self.settings = settings
        self.host = host
        self.library = library_in(host.cache_folder())
        self.tally = Tally()
        self._precisions: dict[torch.device, str] = {}
        self._engines: dict[Executable, str] = {}
        self._waits = 0
        derived.doubt()

    def at_precision(self, variant: Variant) -> Variant:
        if self.settings.precision == "exact":
            return variant
        assert variant.executable is not None
        device, wanted = variant.executable.program.device, self.settings.precision
        if device not in self._precisions:
            is_oneflow = self.settings.engine == "oneflow"
            obstacle = "OneFlow has no kernels for it" if is_oneflow else hardware.lacks(wanted, device)
            self._precisions[device] = "exact" if obstacle else wanted
            if obstacle:
                self.tally.precision_obstacle = obstacle
        return self.library.at_precision(variant, self._precisions[device])

    def engine_for(self, executable: Executable, region: str, tensors: Sequence[torch.Tensor]) -> str:
        """Fixed at first use, so that no picture is made half by one engine and half by another."""
        name = self._engines.get(executable)
        if name is None or name in executable.failures:
            shapes = tuple(tuple(tensor.shape) for tensor in tensors)
            wait = self._wait if self.settings.first_run == "wait" else None
            name = self._engines[executable] = executable.select(self.settings.engine, region, shapes, wait)
            self.tally.jobs |= {job: None for job in executable.jobs.values() if not job.done.is_set()}
        return name

    def count(self, engine: str) -> None:
        self.tally.calls[engine] += 1
        status.count(engine)

    def report(self, region: str, reason: str, is_failure: bool) -> None:
        """A failure is a fallback. Anything else is a split: Python that runs as stock does, by design."""
        self.tally.reasons[reason] = is_failure
        status.record("fallbacks" if is_failure else "splits", region, reason)
        if is_failure and is_strict():
            raise Fallback(f"Slipstream fell back in {region}, and SLIPSTREAM_STRICT is set: {reason}")

    def _wait(self, job: Job) -> None:
        if not job.done.is_set():
            self.tally.jobs[job] = None
            self.host.show_waiting(self._waits)
            self._waits += 1
            background.wait(job, self.host.poll)


class _Current(threading.local):
    run: Run | None = None


current = _Current()


@contextlib.contextmanager
def running(run: Run | None) -> Iterator[None]:
    """On this thread, regions serve `run`. With None they all run as stock does."""
    previous, current.run = current.run, run
    try:
        yield
    finally:
        current.run = previous
