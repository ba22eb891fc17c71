"""The calls for one set of conds, from step to step: when to skip, and how to make up for it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from .forecast import Forecaster, Step
from .passage import Route


@dataclass(frozen=True)
class Level:
    budget: float  # The error that skips in a row may add to the latent, as a share of its length.
    max_skips: int


LEVELS = {"light": Level(0.002, 2), "medium": Level(0.025, 4), "strong": Level(0.08, 6)}


class Stream:
    def __init__(self, sigma: float) -> None:
        self.sigma = sigma
        self.is_refused = False
        self.route: Route | None = None
        self.forecaster = Forecaster()
        # False for a sampler that also looks between its steps, and so may not act on a correction.
        self.is_on_schedule = True
        self._error = 0.0
        self._earlier_skips = 0
        # Each with its probe, its denoised latent, and how far the sampler moved towards that.
        self._skipped: list[tuple[Tensor, Tensor, float]] = []

    def reuse(self, interval: int) -> list[Tensor] | None:
        return self.forecaster.results() if len(self._skipped) + 1 < interval else None

    def forecast(self, probe: Tensor, reach: float, level: Level, slack: float, steps_left: int) -> list[Tensor] | None:
        """`reach` turns an error of the slope into a share of the latent."""
        weights, slope_error = self.forecaster.forecast(probe)
        self._error += slope_error * reach
        # The last step always runs, since nothing after it could make up for an error. The way there is cut evenly.
        distance = steps_left + len(self._skipped) + 1
        even_skips = math.ceil(distance / math.ceil(distance / (level.max_skips + 1))) - 1
        # The estimate holds only about as far as it was last measured.
        may_skip = len(self._skipped) < min(even_skips, self._earlier_skips + 1)
        return self.forecaster.results(weights) if may_skip and self._error < level.budget * slack else None

    def skipped(self, probe: Tensor, denoised: Tensor, pull: float) -> None:
        self._skipped.append((probe, denoised.clone(), pull))

    def restart(self) -> None:
        self.forecaster, self._skipped = Forecaster(), []

    def ran(self, step: Step, results: list[Tensor]) -> Tensor | float:
        """Returns how far the latent lies from where the skipped steps should have taken it."""
        self.forecaster.learn(step, results)
        skipped, self._skipped = self._skipped, []
        self._error, self._earlier_skips = 0.0, len(skipped)
        owed: Tensor | float = 0.0
        for probe, denoised, pull in skipped if self.is_on_schedule else ():
            if (better := self.forecaster.hindsight(probe)) is not None:
                owed = owed + (better - denoised) * pull
        return owed
