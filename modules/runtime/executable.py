"""One program on its engines: which are ready, which is fastest, and which have failed."""

from __future__ import annotations

import functools
import json
import math
import sys
import threading
from collections.abc import Callable

import torch

from ..engines import ENGINES
from ..engines.interface import Files, Runner, Shapes
from ..engines.opaque import opaque
from ..graph.fingerprint import digest
from ..graph.program import Program
from ..store import Store
from . import health, status, versions
from .background import Job, background
from .resident import is_needed, resident
from .settings import compile_seconds
from .worker import Worker, WorkerCrash, WorkerError

ALWAYS_READY = "aten"
# Another engine must beat that one by more than timing noise.
_MIN_GAIN = 1.03
_WORKER_BYTES = 1 << 30  # Its CUDA context and workspaces.
_WORKER_BYTES_PER_ELEMENT = 16  # The inputs, and all that is made from them.
_TRIAL = "trial"
_SECONDS = "seconds.json"


class Executable:
    def __init__(self, program: Program, store: Store) -> None:
        self.program = program
        self.failures: dict[str, str] = {}
        self.jobs: dict[str, Job] = {}
        self._store = store
        self._files: dict[str, Files] = {ALWAYS_READY: {}}  # An engine is ready once it is listed here.
        self._runners: dict[str, Runner] = {}
        self._seconds: dict[str, float] | None = None
        self._region = ""  # The first to use it, which names it in the list of compiles.
        self._shapes: Shapes = ()  # Of the latest run, for compiles and trials.
        self._lock = threading.RLock()

    def meet(self, region: str, shapes: Shapes) -> None:
        self._region, self._shapes = self._region or region, shapes

    def select(self, wanted: str, wait: Callable[[Job], None] | None) -> str:
        """The best engine that is ready. Starts what is missing, and waits for it if given the means."""
        awaited: list[Job] = []
        while True:  # Another server's trial may name an engine that is not ready here.
            with self._lock:
                if wanted == "auto" and self._needs_trial(is_awaited=wait is not None):
                    started = self._start_trial(self._shapes)
                else:
                    started = self._start_engine(self._fastest() if wanted == "auto" else wanted, self._shapes)
            jobs = [job for job in started if job not in awaited]
            if wait is None or not jobs:
                break
            for job in jobs:
                wait(job)
            awaited += jobs
        name = self._fastest() if wanted == "auto" else wanted
        return name if name in self._usable() and name in self._files else ALWAYS_READY

    def runner(self, name: str) -> Runner:
        if self._runs_apart(name):
            return opaque(functools.partial(resident.run, name, self.program))
        if name not in self._runners:
            on_plan = functools.partial(status.count, "plans")
            self._runners[name] = ENGINES[name].load(self.program, self._files[name], on_plan)
        return self._runners[name]

    @functools.cached_property
    def _candidates(self) -> list[str]:
        # The worker finds another package's operators by importing their namespace.
        suits_worker = all(name in sys.modules and name != "__main__" for name in self.program.libraries)
        return [
            name
            for name, engine in ENGINES.items()
            if name == ALWAYS_READY
            or (suits_worker and not engine.missing(self.program.device.type) and engine.has_work(self.program))
        ]

    def _runs_apart(self, name: str) -> bool:
        return is_needed(ENGINES[name].can_crash, self.program.device)

    def _usable(self) -> list[str]:
        return [name for name in self._candidates if name not in self.failures and name not in status.broken_engines]

    def _fastest(self) -> str:
        seconds = {name: time for name, time in (self._seconds or {}).items() if name in self._usable()}
        return min(
            seconds, key=lambda name: seconds[name] * (1 if name == ALWAYS_READY else _MIN_GAIN), default=ALWAYS_READY
        )

    def _needs_trial(self, is_awaited: bool) -> bool:
        if self._seconds is None and _TRIAL not in self.jobs:
            self._load_trial()
        return self._seconds is None and len(self._usable()) > 1 and (is_awaited or self._worker_fits())

    def _worker_fits(self) -> bool:
        """On a full card the worker would fail, or push the server's weights out. A later run asks again."""
        if self.program.device.type != "cuda":
            return True
        needed = _WORKER_BYTES + _WORKER_BYTES_PER_ELEMENT * sum(map(math.prod, self._shapes))
        return torch.cuda.mem_get_info(self.program.device)[0] > needed

    def _start_engine(self, name: str, shapes: Shapes) -> list[Job]:
        if name not in self.jobs and name in self._usable() and name not in self._files and not self._load(name):
            work = self._build if ENGINES[name].builds_files else self._rehearse
            self.jobs[name] = background.submit(functools.partial(work, name, shapes), needs_quiet=False)
        return [self.jobs[name]] if name in self.jobs else []

    def _start_trial(self, shapes: Shapes) -> list[Job]:
        if _TRIAL not in self.jobs:
            for name in self._usable():
                if ENGINES[name].builds_files and name not in self.jobs and not self._store.content(self._key(name)):
                    work = functools.partial(self._build, name, shapes, is_chosen=False)
                    self.jobs[f"{name} for the {_TRIAL}"] = background.submit(work, needs_quiet=False)
            self.jobs[_TRIAL] = background.submit(functools.partial(self._hold_trial, shapes), needs_quiet=True)
        return list(self.jobs.values())

    def _load(self, name: str) -> bool:
        if (files := self._stored(name)) is not None:
            self._files[name] = files
        return files is not None

    def _stored(self, name: str) -> Files | None:
        files = self._store.read(self._key(name))
        status.count("disk_hits", files is not None)
        return files

    def _load_trial(self) -> bool:
        stored = self._store.read(self._key(*self._candidates, _TRIAL))
        self._seconds = json.loads(stored[_SECONDS]) if stored else None
        return stored is not None

    def _build(self, name: str, shapes: Shapes, worker: Worker, is_chosen: bool = True) -> None:
        """Code is megabytes, and most loses its trial. So until it is chosen, only the store holds it."""

        def build() -> None:
            files = self._code(name, shapes, worker)
            if is_chosen:
                self._files[name] = files

        self._attempt(name, "could not compile it", build, worker)

    def _code(self, name: str, shapes: Shapes, worker: Worker) -> Files:
        key = self._key(name)
        with self._store.claim(key, compile_seconds()):
            files = self._files[name] if name in self._files else self._stored(name)
            if files is None:
                with status.compiling(self._region, name, "no code for this graph is in the cache"):
                    files = worker.build(name, self.program, shapes)
                self._store.write(key, files)
                if self._store.content(key) is None:  # It is read-only or full.
                    self._files[name] = files
        return files

    def _rehearse(self, name: str, shapes: Shapes, worker: Worker) -> None:
        """An engine that builds as it runs does so in a child process first, where an abort costs nothing."""

        def rehearse() -> None:
            if self._runs_apart(name):
                resident.prepare(name, self.program, shapes)
            else:
                worker.measure(name, self.program, shapes, {}, to_beat=0)
            self._files[name] = {}

        self._attempt(name, "could not build it", rehearse, worker)

    def _hold_trial(self, shapes: Shapes, worker: Worker) -> None:
        seconds: dict[str, float] = {}

        def measure(name: str) -> None:
            files = self._code(name, shapes, worker) if ENGINES[name].builds_files else {}
            time = worker.measure(name, self.program, shapes, files, seconds.get(ALWAYS_READY))
            seconds.update({} if time is None else {name: time})
            if not files:  # It has nothing to load, and has now been rehearsed.
                self._files[name] = files

        key = self._key(*self._candidates, _TRIAL)
        with self._store.claim(key, compile_seconds()):
            if self._load_trial():
                return
            rivals = [name for name in self._usable() if name != ALWAYS_READY]
            # aten first: its time cuts a hopeless rival's trial short.
            for name in [ALWAYS_READY, *reversed(rivals)] if rivals else []:
                self._attempt(name, "failed its trial", functools.partial(measure, name), worker)
            if self._usable() == self._candidates:
                self._store.write(key, {_SECONDS: json.dumps(seconds).encode()})
        self._seconds = seconds

    def _attempt(self, name: str, failure: str, task: Callable[[], None], worker: Worker) -> None:
        for is_retry in (False, True):
            try:
                return task() if name in self._usable() else None
            except WorkerError as error:
                if name == ALWAYS_READY or not health.is_sound(name, self.program.device, worker):
                    return None
                if is_retry or not isinstance(error, WorkerCrash):  # It may have been killed for memory.
                    self.failures[name] = f"{name} {failure}: {error}"

    def _key(self, *names: str) -> str:
        engines = [(name, ENGINES[name].version(self.program) if name in ENGINES else "") for name in names]
        machine = versions.processor(), versions.accelerator(self.program.device)
        return digest([versions.software(), machine, self.program.digest, engines])
