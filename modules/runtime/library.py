"""All captures and programs of this process, backed by the disk store."""

from __future__ import annotations

import collections
import dataclasses
import json
import threading
from pathlib import Path
from typing import Any

from ..engines.kernels.choice import choices
from ..graph import reads
from ..graph.blueprint import Path as OptionPath
from ..graph.capture import Capture
from ..graph.fingerprint import digest
from ..graph.precision import lowered
from ..graph.program import Program
from ..graph.tracing import guards_hold
from ..store import Store
from . import status, versions
from .check import Race
from .executable import Executable
from .settings import cache_folder, max_cache_bytes

MAX_VARIANTS = 32
_MAX_REMEMBERED = 4096
_CHOICES = "kernel choices"


class Variant:
    """A capture, and what this process has learnt about it."""

    def __init__(self, key: str, capture: Capture, source: str, precision: str = "exact") -> None:
        self.key = key
        self.capture = capture
        self.source = source  # "captured" or "loaded".
        self.precision = precision
        self.lossy: dict[str, Variant | None] = {}
        self.executable: Executable | None = None
        self.checked_engines: set[str] = set()
        self.failure: str | None = None
        # By engine and input sizes. Only the first size is raced, unless a race has been lost.
        self.races: dict[str, dict[Any, Race]] = {}
        self.globals = reads.Globals(capture.reads, capture.read_values)

    def fits(self, key: str, shapes: tuple[Any, ...]) -> bool:
        return key == self.key and guards_hold(self.capture.guards, shapes) and self.globals.hold()


class Family:
    """The captures of one module structure for one form of call. One store entry."""

    def __init__(self, key: str, library: Library) -> None:
        self.key = key
        self._library = library
        self.revealed: frozenset[OptionPath] = frozenset()
        self._variants: list[Variant] = []
        self.refusal: str | None = None  # Holds for every call.
        # By call: why it has no capture, and whether that is a failure.
        self.refusals: dict[Any, tuple[str, bool]] = {}
        self.refresh()

    def find(self, key: str, shapes: tuple[Any, ...]) -> Variant | None:
        for variant in self._variants:
            if variant.fits(key, shapes):
                variant.executable = variant.executable or self._library.executable(variant.capture.program)
                if variant.executable is not None:
                    return variant
        return None

    def cause_of_capture(self, key: str) -> str | None:
        if any(variant.key == key for variant in self._variants):
            return "its graph does not cover these sizes, such as a batch of 1, or a global that it read has changed"
        return "its dtype or device is new, or a setting that it reads" if self._variants else None

    def refresh(self) -> None:
        """Take in what other processes have stored."""
        entry = self._library.read(self.key)
        if entry is not None:
            self.revealed |= {tuple(path) for path in entry["revealed"]}
            stored = [Variant(key, Capture(**capture), "loaded") for key, capture in entry["variants"]]
            known = [(variant.key, variant.capture) for variant in self._variants]
            self._variants = [*self._variants, *(new for new in stored if (new.key, new.capture) not in known)]

    def add(self, key: str, capture: Capture, program: Program) -> Variant:
        """Call it with the entry claimed and refreshed."""
        variant = Variant(key, capture, "captured")
        variant.executable = self._library.add_program(program)
        others = [other for other in self._variants if (other.key, other.capture) != (key, capture)]
        self._variants = [variant, *others][:MAX_VARIANTS]
        variants = [[other.key, dataclasses.asdict(other.capture)] for other in self._variants]
        self._library.write(self.key, {"revealed": sorted(self.revealed), "variants": variants})
        return variant


class Library:
    def __init__(self, folder: Path) -> None:
        self.store = Store(folder, max_cache_bytes())
        self._families: dict[str, Family] = {}
        self._executables: dict[str, Executable] = {}
        # By module structure. It stops the tracing of a module whose key changes at every call.
        self.capture_attempts: collections.Counter[str] = collections.Counter()
        # Classes that keep a cache in list arguments, with those arguments' names. Each size would fail alike.
        self.cache_keepers: dict[tuple[str, tuple[str, ...]], str] = {}
        # Held while tracing, which switches flags that are global to torch.
        self.lock = threading.RLock()
        choices.made, choices.on_new = (self.read(_CHOICES) or {}) | choices.made, self._store_choices

    def family(self, key: str) -> Family:
        with self.lock:
            if key not in self._families:
                remember(self._families, key, Family(key, self))
            return self._families[key]

    def executable(self, program_digest: str) -> Executable | None:
        with self.lock:
            if program_digest not in self._executables and (data := self.read(program_digest)) is not None:
                status.count("disk_hits")
                self._executables[program_digest] = Executable(Program.from_json(data), self.store)
            return self._executables.get(program_digest)

    def at_precision(self, exact: Variant, precision: str) -> Variant:
        """`exact` itself, if nothing in it can run so, or if that has failed."""
        assert exact.executable is not None
        if precision != "exact" and precision not in exact.lossy:
            exact.lossy[precision] = None
            if (program := lowered(exact.executable.program, precision)) is not None:
                variant = Variant(exact.key, exact.capture, exact.source, precision)
                variant.executable = self._executables.setdefault(program.digest, Executable(program, self.store))
                exact.lossy[precision] = variant
        lossy = exact.lossy.get(precision)
        return exact if lossy is None or lossy.failure is not None else lossy

    def add_program(self, program: Program) -> Executable:
        self.write(program.digest, program.to_json())
        return self._executables.setdefault(program.digest, Executable(program, self.store))

    def _store_choices(self) -> None:
        self.write(_CHOICES, dict(list(choices.made.items())[-_MAX_REMEMBERED:]))

    def read(self, key: str) -> Any:
        files = self.store.read(digest([versions.software(), key]))
        return None if files is None else json.loads(files["data.json"])

    def write(self, key: str, data: Any) -> None:
        self.store.write(digest([versions.software(), key]), {"data.json": json.dumps(data).encode()})


def remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    """For tables that can be filled again, and that a module with ever-changing arguments would grow forever."""
    if len(table) >= _MAX_REMEMBERED:
        table.clear()
    table[key] = value


_libraries: dict[Path, Library] = {}


def library_in(default_folder: Path | None) -> Library:
    folder = cache_folder(default_folder)
    return _libraries.get(folder) or _libraries.setdefault(folder, Library(folder))
