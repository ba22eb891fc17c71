"""The cache's entries: atomic, checksummed, locked and size-capped.

An entry is one file, `<key>.slip`: a format line, a SHA-256 of the key and the body, and the body,
a zip of named files. An entry that fails any test reads as absent, and is rebuilt.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import logging
import os
import re
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

FORMAT = 1
ENTRY_NAME = re.compile(r"([0-9a-f]{32})\.slip")
_MAGIC = f"slipstream {FORMAT}\n".encode()
_HEADER_BYTES = len(_MAGIC) + hashlib.sha256().digest_size
_LEFTOVER_NAME = re.compile(r"[0-9a-f]{32}\.(\w+\.slip-part|slip-lock)")
_ABANDONED_SECONDS = 3600

log = logging.getLogger("slipstream")


@dataclass(frozen=True, order=True)
class Entry:
    last_used: float
    key: str
    size: int


class Store:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self.max_bytes = max_bytes
        self._has_warned = False

    def read(self, key: str) -> dict[str, bytes] | None:
        content = self.content(key)
        if content is None:
            return None
        with contextlib.suppress(OSError):  # The cache may be read-only.
            os.utime(self._path(key))
        with zipfile.ZipFile(io.BytesIO(content[_HEADER_BYTES:])) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    def write(self, key: str, files: dict[str, bytes]) -> None:
        """A failure costs one warning: everything works without the cache."""
        body = io.BytesIO()
        with zipfile.ZipFile(body, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        try:
            self.put(key, _header(key, body.getvalue()) + body.getvalue())
            self.prune(self.max_bytes)
        except OSError as error:
            if not self._has_warned:
                log.warning("Slipstream cannot write its cache (%s). SLIPSTREAM_CACHE_DIR can move it.", error)
            self._has_warned = True

    def content(self, key: str) -> bytes | None:
        """The entry's file, if it is intact."""
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        return content if is_intact(key, content) else None

    def put(self, key: str, content: bytes) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(".slip-part", f"{key}.", self.folder)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(content)
            os.chmod(partial, 0o644)
            os.replace(partial, self._path(key))
        finally:
            Path(partial).unlink(missing_ok=True)

    def remove(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)

    def entries(self) -> list[Entry]:
        """Least recently used first."""
        return sorted(Entry(stat.st_mtime, path.stem, stat.st_size) for path, stat in self._files(ENTRY_NAME))

    def prune(self, max_bytes: int, used_since: float = 0.0) -> list[Entry]:
        """Returns what it removed. Only our own files go: the folder may hold others."""
        for path, stat in self._files(_LEFTOVER_NAME):
            if time.time() - stat.st_mtime > _ABANDONED_SECONDS:
                path.unlink(missing_ok=True)
        entries, removed = self.entries(), []
        total = sum(entry.size for entry in entries)
        for entry in entries:
            if total > max_bytes or entry.last_used < used_since:
                self.remove(entry.key)
                removed.append(entry)
                total -= entry.size
        return removed

    def clear(self) -> list[Entry]:
        return self.prune(0, used_since=float("inf"))

    def kind(self, key: str) -> str:
        try:
            with zipfile.ZipFile(self._path(key)) as archive:
                names = archive.namelist()
        except (OSError, zipfile.BadZipFile):
            return "damaged"
        return {"data.json": "graph", "seconds.json": "engine trial"}.get(names[0] if names else "", "compiled code")

    @contextlib.contextmanager
    def claim(self, key: str, seconds: float, poll: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Keeps other servers from making the same entry. Without the lock, the worst case is work done twice."""
        path, deadline = self.folder / f"{key}.slip-lock", time.monotonic() + seconds
        lock = filelock.FileLock(path)
        try:
            with contextlib.suppress(OSError, NotImplementedError):
                self.folder.mkdir(parents=True, exist_ok=True)
                while not lock.is_locked and time.monotonic() < deadline and os.access(self.folder, os.W_OK):
                    poll()
                    with contextlib.suppress(filelock.Timeout):
                        lock.acquire(timeout=0.2)
            yield
        finally:
            lock.release()

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.slip"

    def _files(self, name: re.Pattern[str]) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self.folder.glob("*.slip*"):
            if name.fullmatch(path.name) and path.is_file():
                with contextlib.suppress(FileNotFoundError):  # Another server was quicker.
                    yield path, path.stat()


def is_intact(key: str, content: bytes) -> bool:
    return content[:_HEADER_BYTES] == _header(key, content[_HEADER_BYTES:])


def _header(key: str, body: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(key.encode() + body).digest()
