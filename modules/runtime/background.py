"""The queue of compiles and trials, worked off by one thread and one low-priority process."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from . import status
from .worker import Worker

_QUIET_SECONDS = 1.0
# The process takes seconds to start, and about a gigabyte while it lives.
_LINGER_SECONDS = 10.0


@dataclass(eq=False)
class Job:
    work: Callable[[Worker], None]
    needs_quiet: bool  # A trial measures time, so it waits until nothing else runs.
    is_awaited: bool = False
    done: threading.Event = field(default_factory=threading.Event)


class Background:
    def __init__(self) -> None:
        self.host_is_busy: Callable[[], bool] = lambda: False
        self._jobs: list[Job] = []
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._active_calls = 0
        self._last_call = 0.0

    def submit(self, work: Callable[[Worker], None], needs_quiet: bool) -> Job:
        job = Job(work, needs_quiet)
        status.count("pending")
        with self._changed:
            self._jobs.append(job)
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="slipstream", daemon=True)
                self._thread.start()
        return job

    def wait(self, job: Job, poll: Callable[[], None]) -> None:
        """`poll` may raise to stop waiting. The job goes on."""
        with self._changed:
            job.is_awaited = True
            self._changed.notify()
        while not job.done.wait(0.1):
            poll()

    @contextlib.contextmanager
    def model_running(self) -> Iterator[None]:
        with self._changed:
            self._active_calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._active_calls -= 1
                self._last_call = time.monotonic()

    def _serve(self) -> None:
        worker = Worker()
        while True:
            with self._changed:
                deadline = time.monotonic() + _LINGER_SECONDS
                while (job := self._next_job()) is None and time.monotonic() < deadline:
                    self._changed.wait(0.25)
                if job is None and not self._jobs:
                    self._thread = None
                    break
            if job is None:
                worker.stop()
            else:
                self._run(job, worker)
        worker.stop()

    def _run(self, job: Job, worker: Worker) -> None:
        try:
            job.work(worker)
        except Exception:
            status.log.exception("Slipstream's background job failed.")
        with self._changed:
            self._jobs.remove(job)
        status.count("pending", -1)
        job.done.set()

    def _next_job(self) -> Job | None:
        is_quiet = not self._active_calls and time.monotonic() - self._last_call > _QUIET_SECONDS
        ready = [
            job for job in self._jobs if job.is_awaited or not job.needs_quiet or (is_quiet and not self.host_is_busy())
        ]
        # Compiles go before trials, which need their files.
        return min(ready, key=lambda job: (not job.is_awaited, job.needs_quiet), default=None)


background = Background()
