"""Differences between two readings of Slipstream's status."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Gain:
    compiles: int
    plans: int
    disk_hits: int
    replays: int
    graph_replays: int
    calls: dict[str, int]
    fallbacks: list[str]
    splits: list[str]

    @property
    def compiled_calls(self) -> int:
        return sum(self.calls.values()) - self.calls["eager"]


class Gains:
    """Each call gives what the status gained since the last."""

    def __init__(self, read_status: Callable[[], dict[str, Any]]) -> None:
        self._read_status = read_status
        self._before = read_status()

    def __call__(self) -> Gain:
        before, now = self._before, self._read_status()
        self._before = now
        counts = {
            name: now[name] - before[name] for name in ("compiles", "plans", "disk_hits", "replays", "graph_replays")
        }
        reasons: dict[str, Any] = {
            kind: [f"{entry['region']}: {entry['reason']}" for entry in now[kind] if entry not in before[kind]]
            for kind in ("fallbacks", "splits")
        }
        return Gain(
            calls={name: count - before["calls"][name] for name, count in now["calls"].items()}, **counts, **reasons
        )
