"""What one run has used, for the user to see."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from .background import Job
from .check import Race
from .library import Variant


@dataclass
class Tally:
    calls: collections.Counter[str] = field(default_factory=collections.Counter)  # By engine, or "eager".
    first_uses: collections.Counter[str] = field(default_factory=collections.Counter)  # By `Variant.source`.
    reasons: dict[str, bool] = field(default_factory=dict)  # For running as stock, and whether each is a failure.
    jobs: dict[Job, None] = field(default_factory=dict)
    precision_obstacle: str | None = None
    has_lossy_calls: bool = False
    _races: collections.Counter[Race] = field(default_factory=collections.Counter)

    def add(self, variant: Variant, race: Race | None) -> None:
        self.has_lossy_calls |= variant.precision != "exact"
        if race is not None:
            self._races[race] += 1

    @property
    def speed_up(self) -> float | None:
        """Of the compiled blocks, from each one's first calls beside stock's."""
        races = list(self._races.items())
        ours = sum(race.best_seconds * calls for race, calls in races)
        return sum(race.stock_seconds * calls for race, calls in races) / ours if ours else None
