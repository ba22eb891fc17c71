"""One program on its engines: which are ready, which is fastest, and which have failed."""

from __future__ import annotations

import functools
import json
import sys
import threading
from collections.abc import Callable

from ..engines import ENGINES
from ..engines.interface import Files, Runner, Shapes
from ..graph.fingerprint import digest
from ..graph.program import Program
from ..store import Store
from . import status, versions
from .background import Job, background
from .worker import Worker, WorkerError

ALWAYS_READY = "aten"
# Another engine must beat that one by more than timing noise.
_MIN_GAIN = 1.03
_TRIAL = "trial"


class Executable:
    def __init__(self, program: Program, store: Store) -> None:
        self.program = program
        self.failures: dict[str, str] = {}
        self._store = store
        self._files: dict[str, Files] = {}
        self._runners: dict[str, Runner] = {}
        self._jobs: dict[str, Job] = {}
        self._seconds: dict[str, float] | None = None
        self._lock = threading.RLock()

    def select(self, wanted: str, shapes: Shapes, wait: Callable[[Job], None] | None) -> str:
        """The best engine that is ready. Starts what is missing, and waits for it if given the means."""
        with self._lock:
            needed = self._fastest_or_jobs(shapes) if wanted == "auto" else [wanted]
            jobs = [job for name in needed if (job := self._prepare(name, shapes)) is not None]
        for job in jobs if wait is not None else ():
            wait(job)  # type: ignore[misc]
        name = self._fastest() if wanted == "auto" else wanted
        return name if name in self._usable() and self._has_files(name) else ALWAYS_READY

    def runner(self, name: str) -> Runner:
        if name not in self._runners:
            on_plan = functools.partial(status.count, "plans")
            self._runners[name] = ENGINES[name].load(self.program, self._files.get(name, {}), on_plan)
        return self._runners[name]

    @functools.cached_property
    def _candidates(self) -> list[str]:
        return [
            name
            for name, engine in ENGINES.items()
            if not engine.missing(self.program.device.type)
            and engine.has_work(self.program)
            and (self._suits_worker or not engine.builds_files)
        ]

    @functools.cached_property
    def _suits_worker(self) -> bool:
        """The worker finds another package's operators by importing their namespace."""
        return all(name in sys.modules and name != "__main__" for name in self.program.libraries)

    def _usable(self) -> list[str]:
        return [name for name in self._candidates if name not in self.failures]

    def _has_files(self, name: str) -> bool:
        return name in self._files or not ENGINES[name].builds_files

    def _fastest(self) -> str:
        seconds = {name: time for name, time in (self._seconds or {}).items() if name not in self.failures}
        return min(
            seconds, key=lambda name: seconds[name] * (1 if name == ALWAYS_READY else _MIN_GAIN), default=ALWAYS_READY
        )

    def _fastest_or_jobs(self, shapes: Shapes) -> list[str]:
        if self._seconds is None and _TRIAL not in self._jobs:
            stored = self._store.read(self._key(*self._candidates, _TRIAL))
            self._seconds = json.loads(stored["seconds.json"]) if stored else None
        if self._seconds is not None or len(self._candidates) == 1 or not self._suits_worker:
            return [self._fastest()]
        return [*self._candidates, _TRIAL]

    def _prepare(self, name: str, shapes: Shapes) -> Job | None:
        if name in self._jobs:
            return self._jobs[name]
        if name == _TRIAL:
            self._jobs[name] = background.submit(functools.partial(self._measure, shapes), needs_quiet=True)
        elif name in self._usable() and not self._has_files(name) and not self._load(name):
            status.count("compiles")
            self._jobs[name] = background.submit(functools.partial(self._build, name, shapes), needs_quiet=False)
        return self._jobs.get(name)

    def _load(self, name: str) -> bool:
        files = self._store.read(self._key(name))
        if files is not None:
            status.count("disk_hits")
            self._files[name] = files
        return files is not None

    def _build(self, name: str, shapes: Shapes, worker: Worker) -> None:
        try:
            files = worker.build(name, self.program, shapes)
        except WorkerError as error:
            self.failures[name] = f"{name} could not compile it: {error}"
            return
        self._store.write(self._key(name), files)
        self._files[name] = files

    def _measure(self, shapes: Shapes, worker: Worker) -> None:
        seconds: dict[str, float] = {}
        for name in reversed(self._usable()):  # aten first: its time cuts a hopeless rival's trial short.
            try:
                time = worker.measure(name, self.program, shapes, self._files.get(name, {}), seconds.get(ALWAYS_READY))
                seconds.update({} if time is None else {name: time})
            except WorkerError as error:
                if name != ALWAYS_READY:
                    self.failures[name] = f"{name} failed its trial: {error}"
        if not self.failures:
            self._store.write(self._key(*self._candidates, _TRIAL), {"seconds.json": json.dumps(seconds).encode()})
        self._seconds = seconds

    def _key(self, *names: str) -> str:
        engines = [(name, ENGINES[name].version(self.program) if name in ENGINES else "") for name in names]
        machine = versions.processor(), versions.accelerator(self.program.device)
        return digest([versions.software(), machine, self.program.digest, engines])
