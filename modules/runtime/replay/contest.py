"""Keeps a model that is not replayed from running slower than stock.

A block's own race leaves out what finding and checking its graph costs. That counts where a fast GPU waits for Python.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .. import check
from ..library import remember
from ..run import Run, running
from ..tally import Use

# In a longer call Python's share is too small to lose by.
_MAX_SECONDS = 0.15
_SLOWER = "its steps are so short that they are faster without compiled blocks"


class Contest:
    """After a short call of ours, one runs as stock, and our next calls race it. None is made twice."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._is_short: dict[Any, bool] = {}
        self._races: dict[Any, check.Race] = {}

    def call(self, usual: Callable[[], Any], arguments: Sequence[Any], run: Run) -> Any:
        if not run.settings.may_lose or run.settings.step_cache != "off" or run.host.recording():
            return usual()
        tensors = [x for x in arguments if isinstance(x, Tensor)]
        key = run.settings, run.tally.replay_obstacle, tuple(x.shape for x in tensors)
        race = self._races.get(key)
        if race is None and self._is_short.get(key):
            with running(None):
                result, seconds = timed(usual, tensors)
            remember(self._races, key, check.Race(seconds))
        elif race is not None and race.is_lost:
            with running(None):
                result = usual()
            run.count(Use("eager"))
            run.report(self._name, _SLOWER, is_failure=False)
        elif race.is_open if race else key not in self._is_short:
            doubts = run.tally.doubts
            result, seconds = timed(usual, tensors)
            if run.tally.doubts == doubts and race:
                race.record(seconds)
            elif run.tally.doubts == doubts:
                remember(self._is_short, key, seconds < _MAX_SECONDS)
        else:
            result = usual()
        return result


def timed(call: Callable[[], Any], tensors: Sequence[Tensor]) -> tuple[Any, float]:
    devices = {x.device for x in tensors}
    for device in devices:
        check.finish(device)
    start = time.perf_counter()
    result = call()
    for device in devices:
        check.finish(device)
    return result, time.perf_counter() - start
