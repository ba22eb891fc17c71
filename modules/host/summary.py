"""Puts a run into words, for its node."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..runtime.settings import Settings
from ..runtime.tally import Tally

_MAX_SHOWN_REASONS = 3


@dataclass
class Summary:
    settings: Settings
    tally: Tally
    is_running: bool = True
    step_seconds: list[float] = field(default_factory=list)
    skipped_steps: int = 0
    notes: dict[str, None] = field(default_factory=dict)

    def lines(self) -> list[str]:
        lines = [
            self._compiling(),
            self._calls(),
            self._speed_up(),
            self._replays(),
            self._precision(),
            self._skipping(),
        ]
        reasons = sorted(self.tally.reasons.copy().items(), key=lambda item: not item[1])[:_MAX_SHOWN_REASONS]
        lines += [f"{'Fell back' if is_failure else 'As stock'}: {why.rstrip('.')}." for why, is_failure in reasons]
        return [line for line in (*lines, *(f"{note}." for note in list(self.notes))) if line]

    def _compiling(self) -> str:
        jobs, uses = list(self.tally.jobs), self.tally.first_uses
        done = sum(job.done.is_set() for job in jobs)
        if done < len(jobs):
            where = "" if self.settings.first_run == "wait" else " in the background"
            return f"Compiling {done + 1} of {len(jobs)}{where}. This happens once."
        sources = {"captured": uses["captured"], "loaded from the cache": uses["loaded"]}
        listed = ", ".join(f"{count} {source}" for source, count in sources.items() if count)
        return f"Graphs: {listed}." if listed else "Running." if self.is_running else "Nothing had to be compiled."

    def _calls(self) -> str:
        calls = self.tally.calls.copy()
        if not calls:
            return "" if self.is_running else "Block calls: none."
        engines = ", ".join(f"{n} {'as stock' if name == 'eager' else f'on {name}'}" for name, n in calls.most_common())
        return f"Block calls: {engines} ({100 * (calls.total() - calls['eager']) // calls.total()}% compiled)."

    def _speed_up(self) -> str:
        ratio = self.tally.speed_up
        return "" if ratio is None else f"Compiled blocks measured {ratio:.1f}x as fast as stock."

    def _replays(self) -> str:
        tally = self.tally
        if tally.replays[True]:
            return f"Replayed {tally.replays.total()} model calls, {tally.replays[True]} from a CUDA graph."
        if tally.replays:
            without = f" No CUDA graph: {tally.graph_obstacle}." if tally.graph_obstacle else ""
            return f"Replayed {tally.replays.total()} model calls.{without}"
        return f"Not replayed: {tally.replay_obstacle}." if tally.replay_obstacle else ""

    def _precision(self) -> str:
        if self.settings.precision == "exact" or self.tally.has_lossy_calls or self.is_running:
            return ""
        obstacle = self.tally.precision_obstacle or "no compiled layer has a dtype that would gain"
        return f"Precision {self.settings.precision} changes nothing here: {obstacle}."

    def _skipping(self) -> str:
        if self.settings.step_cache != "off":
            return f"Skipped the deep blocks in {self.skipped_steps} of {len(self.step_seconds)} steps."
        return "cache_interval does nothing while step_cache is off." if self.settings.has_fixed_interval else ""
