"""What one run has used, for the user to see."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import NamedTuple

from .background import Job
from .check import Race
from .library import Variant


class Use(NamedTuple):
    """One kind of block call."""

    engine: str  # Or "eager".
    variant: Variant | None = None
    race: Race | None = None


@dataclass
class Tally:
    uses: collections.Counter[Use] = field(default_factory=collections.Counter)
    first_uses: collections.Counter[str] = field(default_factory=collections.Counter)  # By `Variant.source`.
    reasons: dict[str, bool] = field(default_factory=dict)  # For running as stock, and whether each is a failure.
    jobs: dict[Job, None] = field(default_factory=dict)
    precision_obstacle: str | None = None
    doubts: int = 0  # Block calls after which the next may go another way: captures, checks, close races, failures.
    replays: collections.Counter[bool] = field(default_factory=collections.Counter)  # By whether from a CUDA graph.
    replay_obstacle: str | None = None
    graph_obstacle: str | None = None

    @property
    def calls(self) -> collections.Counter[str]:
        calls: collections.Counter[str] = collections.Counter()
        for use, count in self.uses.copy().items():
            calls[use.engine] += count
        return calls

    @property
    def has_lossy_calls(self) -> bool:
        return any(use.variant and use.variant.precision != "exact" for use in list(self.uses))

    @property
    def speed_up(self) -> float | None:
        """Of the compiled blocks, from each one's first calls beside stock's."""
        races = [(use.race, count) for use, count in self.uses.copy().items() if use.race]
        ours = sum(race.best_seconds * calls for race, calls in races)
        return sum(race.stock_seconds * calls for race, calls in races) / ours if ours else None
