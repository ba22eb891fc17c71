"""What has happened since the process started."""

from __future__ import annotations

import collections
import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import Any

from ..engines import ENGINES

MAX_REASONS = 500
_MAX_LISTED_COMPILES = 200
_COUNTERS = ("compiles", "plans", "disk_hits", "pending", "skipped_steps", "replays", "graph_replays")
log = logging.getLogger("slipstream")

_lock = threading.Lock()
_counts: collections.Counter[str] = collections.Counter()
_reasons: dict[str, dict[tuple[str, str], None]] = {"fallbacks": {}, "splits": {}}
_compiles: collections.deque[dict[str, Any]] = collections.deque(maxlen=_MAX_LISTED_COMPILES)
# Installed, but failing on any graph: each with the cause and the fix.
broken_engines: dict[str, str] = {}


def count(name: str, amount: int = 1) -> None:
    with _lock:
        _counts[name] += amount


@contextlib.contextmanager
def compiling(region: str, kind: str, cause: str) -> Iterator[None]:
    """Counts and lists a compile, if it succeeds."""
    start = time.perf_counter()
    yield
    with _lock:
        _counts["compiles"] += 1
        _compiles.append({"region": region, "kind": kind, "cause": cause, "seconds": time.perf_counter() - start})


def recent_compiles() -> list[dict[str, Any]]:
    with _lock:
        return list(_compiles)


def record(kind: str, region: str, reason: str) -> None:
    with _lock:
        reasons = _reasons[kind]
        is_new = (region, reason) not in reasons
        reasons[region, reason] = None
        if len(reasons) > MAX_REASONS:
            del reasons[next(iter(reasons))]
    if is_new:
        log.log(logging.WARNING if kind == "fallbacks" else logging.DEBUG, "Slipstream, %s: %s", region, reason)


def snapshot(device_type: str = "cpu") -> dict[str, Any]:
    missing = {name: engine.missing(device_type) or broken_engines.get(name) for name, engine in ENGINES.items()}
    with _lock:
        return {
            "engines": {name: {"available": reason is None, "reason": reason} for name, reason in missing.items()},
            **{name: _counts[name] for name in _COUNTERS},
            "calls": {name: _counts[name] for name in (*ENGINES, "eager")},
            **{kind: [{"region": region, "reason": why} for region, why in found] for kind, found in _reasons.items()},
        }


def describe_error(error: BaseException) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:300]}"
