"""What has happened since the process started."""

from __future__ import annotations

import collections
import logging
import threading
from typing import Any

from ..engines import ENGINES

MAX_REASONS = 500
log = logging.getLogger("slipstream")

_lock = threading.Lock()
_counts: collections.Counter[str] = collections.Counter()
_reasons: dict[str, dict[tuple[str, str], None]] = {"fallbacks": {}, "splits": {}}


def count(name: str, amount: int = 1) -> None:
    with _lock:
        _counts[name] += amount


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
    missing = {name: engine.missing(device_type) for name, engine in ENGINES.items()}
    with _lock:
        return {
            "engines": {name: {"available": reason is None, "reason": reason} for name, reason in missing.items()},
            **{name: _counts[name] for name in ("compiles", "plans", "disk_hits", "pending", "skipped_steps")},
            "calls": {name: _counts[name] for name in (*ENGINES, "eager")},
            **{kind: [{"region": region, "reason": why} for region, why in found] for kind, found in _reasons.items()},
        }


def describe_error(error: BaseException) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line[:300]}"
