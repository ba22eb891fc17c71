"""The disk cache: atomic, checksummed, locked and size-capped. It holds no weights and no prompts.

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
from collections.abc import Iterator
from pathlib import Path

import filelock

FORMAT = 1
DEFAULT_MAX_BYTES = 2 << 30
_MAGIC = f"slipstream {FORMAT}\n".encode()
_OWN_FILE = re.compile(r"[0-9a-f]{32}\.(slip|\w+\.slip-part)")
_LOCK_SECONDS = 5
_ABANDONED_SECONDS = 3600

log = logging.getLogger("slipstream")


class Store:
    def __init__(self, folder: Path, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.folder = folder
        self.max_bytes = max_bytes
        self._has_warned = False

    def read(self, key: str) -> dict[str, bytes] | None:
        path = self._path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        header = len(_MAGIC) + hashlib.sha256().digest_size
        if content[:header] != _header(key, content[header:]):
            return None
        with contextlib.suppress(OSError):  # The cache may be read-only.
            os.utime(path)
        with zipfile.ZipFile(io.BytesIO(content[header:])) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    def write(self, key: str, files: dict[str, bytes]) -> None:
        """A failure costs one warning: everything works without the cache."""
        body = io.BytesIO()
        with zipfile.ZipFile(body, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        try:
            self._replace(self._path(key), _header(key, body.getvalue()) + body.getvalue())
            self._evict()
        except OSError as error:
            if not self._has_warned:
                log.warning("Slipstream cannot write its cache (%s). SLIPSTREAM_CACHE_DIR can move it.", error)
            self._has_warned = True

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """For reading and rewriting an entry. Without the lock, the worst case is one lost update."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.folder / "slipstream.lock", timeout=_LOCK_SECONDS))
            yield

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.slip"

    def _replace(self, path: Path, content: bytes) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        handle, partial = tempfile.mkstemp(".slip-part", f"{path.stem}.", self.folder)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(content)
            os.chmod(partial, 0o644)
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _evict(self) -> None:
        """Least recently used first. Only our own files: the folder may hold others."""
        entries = []
        for entry in os.scandir(self.folder):
            if _OWN_FILE.fullmatch(entry.name):
                with contextlib.suppress(FileNotFoundError):  # Another server was quicker.
                    entries.append((entry.stat().st_mtime, entry.stat().st_size, Path(entry.path)))
        total = sum(size for _, size, _ in entries)
        for used, size, path in sorted(entries):
            is_partial = path.suffix != ".slip"
            if time.time() - used > _ABANDONED_SECONDS if is_partial else total > self.max_bytes:
                path.unlink(missing_ok=True)
                total -= size


def _header(key: str, body: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(key.encode() + body).digest()
