"""One sampling run, or one call of a compiled module: its toggles, its host, and what it has used."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..engines.kernels import derived, hardware
from ..graph.blueprint import Conventions, Structure
from . import status
from .background import Job, background
from .executable import Executable
from .library import Variant, library_in
from .residence import Residence
from .settings import Settings, is_strict
from .tally import Tally, Use


class Fallback(RuntimeError):
    """Raised in strict mode, where a region would otherwise have fallen back."""


class Host(Conventions):
    """What the runtime asks of the program around it. The defaults suit plain torch."""

    # For replays. Prefixes of the Python modules whose code keeps no state between calls, and of those
    # whose code only moves weights or looks for Cancel.
    model_modules: tuple[str, ...] = ()
    bookkeeping_modules: tuple[str, ...] = ()
    unkeyed_options: frozenset[str] = frozenset()  # Code that names one of them is not replayed.

    def options_for_replay(self, options: dict[str, Any]) -> dict[str, Any]:
        return options

    def residence(self, structures: Sequence[Structure]) -> Residence:
        return Residence(structures)

    def spare_bytes(self, device: torch.device) -> int:
        """The memory that is free, and that the host has no plans for."""
        return 0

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

    def engine_for(self, executable: Executable, use: tuple[str, Sequence[torch.Tensor]] | None = None) -> str:
        """Fixed at first use, so that no picture is made half by one engine and half by another.

        `use` is the region's name and its operands. A replay has neither, and goes by the last.
        """
        name = self._engines.get(executable)
        if name is None or name in executable.failures:
            if use is not None:
                executable.meet(use[0], tuple(tuple(tensor.shape) for tensor in use[1]))
            wait = self._wait if self.settings.first_run == "wait" else None
            name = self._engines[executable] = executable.select(self.settings.engine, wait)
            self.tally.jobs |= {job: None for job in executable.jobs.values() if not job.done.is_set()}
        return name

    def count(self, use: Use, calls: int = 1) -> None:
        self.tally.uses[use] += calls
        status.count(use.engine, calls)

    def count_replay(
        self, uses: Mapping[Use, int], reasons: dict[str, bool], is_graph: bool, graph_obstacle: str | None
    ) -> None:
        for use, calls in uses.items():
            self.count(use, calls)
        self.tally.reasons.update(reasons)
        self.tally.replays[is_graph] += 1
        self.tally.graph_obstacle = graph_obstacle
        status.count("replays")
        status.count("graph_replays", is_graph)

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
    is_inside_whole = False
    # Hooks of ours inside a whole call set it. It gives what they depend on and write to, or raises `Uncapturable`.
    hidden_argument: Callable[[], Any] | None = None


current = _Current()


@contextlib.contextmanager
def running(run: Run | None) -> Iterator[None]:
    """On this thread, regions serve `run`. With None they all run as stock does."""
    previous, current.run = current.run, run
    try:
        yield
    finally:
        current.run = previous
