"""The memory that replays hold for a run. It goes when the run ends or falls silent, or a model is unloaded."""

from __future__ import annotations

import threading
import time
from typing import Any

from ...engines.kernels import memory
from ..run import Run

# ComfyUI skips a ControlNet's clean-up after an error. Replayed steps follow each other far sooner than this.
_SILENT_SECONDS = 10.0
_lock = threading.Lock()
_held: dict[Run, dict[Any, Any]] = {}
_last_use: dict[Run, float] = {}
_is_watched = threading.Event()


def of(run: Run) -> dict[Any, Any]:
    with _lock:
        _last_use[run] = time.monotonic()
        if not _is_watched.is_set():
            _is_watched.set()
            threading.Thread(target=_watch, name="slipstream-replay", daemon=True).start()
        return _held.setdefault(run, {})


def release(run: Run) -> None:
    with _lock:
        _last_use.pop(run, None)
        held = _held.pop(run, None)
    del held  # Outside the lock, since a CUDA graph waits for the card as it goes.


def release_all() -> None:
    """A run that goes on only has to prepare its replays again."""
    with _lock:
        runs = list(_held)
    while runs:
        release(runs.pop())


def _watch() -> None:
    while True:
        time.sleep(_SILENT_SECONDS / 4)
        with _lock:
            if not _last_use:
                _is_watched.clear()
                return
            silent = [run for run, last in _last_use.items() if time.monotonic() - last > _SILENT_SECONDS]
        while silent:
            release(silent.pop())
            memory.release()
