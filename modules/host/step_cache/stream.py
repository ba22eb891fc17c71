"""The calls for one set of conds, from step to step: when to skip, and how to make up for it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .forecast import Forecaster, Step
from .passage import Route


@dataclass(frozen=True)
class Level:
    budget: float  # The error that skips in a row may add to the latent, as a share of its length.
    max_skips: int
    max_coasts: int  # Of those skips, how many in a row may go without the probe.


_SAME_PLACE = 0.8
LEVELS = {"light": Level(0.003, 2, 2), "medium": Level(0.012, 4, 2), "strong": Level(0.03, 4, 4)}


@dataclass(frozen=True)
class Moment:
    steps_left: int
    pull: float  # How far the sampler will move towards the denoised latent.
    reach: float  # Turns an error of the slope into a share of the latent.
    level: Level
    slack: float  # Multiplies the budget.


class Stream:
    def __init__(self, sigma: float) -> None:
        self.sigma = sigma
        self.is_refused = False
        self.route: Route | None = None
        self.forecaster = Forecaster()
        # False for a sampler that also looks between its steps, and so may not act on a correction.
        self.is_on_schedule = True
        self._position: Tensor | None = None
        self._has_jumped = False
        self._error = 0.0
        self._earlier_skips = 0
        # Each with its probe, if it had one, and its denoised latent.
        self._skipped: list[tuple[Moment, Tensor | None, Tensor]] = []

    def move_to(self, sigma: float, position: Tensor) -> None:
        """A tile or context window that shifts gives the stream another part of the latent."""
        earlier = position if self._position is None else self._position
        self._has_jumped = bool(torch.cosine_similarity(position, earlier, 0) < _SAME_PLACE)
        self.sigma, self._position = sigma, position

    def may_skip(self, now: Moment, interval: int = 0) -> bool:
        """As far as is known before the model is called."""
        if interval:
            return len(self._skipped) + 1 < interval
        # The last step always runs, since nothing after it could make up for an error. The way there is cut evenly.
        distance = now.steps_left + len(self._skipped) + 1
        even_skips = math.ceil(distance / math.ceil(distance / (now.level.max_skips + 1))) - 1
        # The estimate holds only about as far as it was last measured.
        is_in_reach = len(self._skipped) < min(even_skips, self._earlier_skips + 1)
        return is_in_reach and now.slack > 0 and self.forecaster.has_estimate

    def coast(self, now: Moment) -> Tensor | None:
        """A slope with no call of the model at all."""
        coasts = sum(probe is None for _, probe, _ in self._skipped[-now.level.max_coasts :])
        if self._has_jumped or not self.is_on_schedule or coasts == now.level.max_coasts:
            return None
        slope, error = self.forecaster.slope_at(now.steps_left)
        return slope if self._affords(error, now) else None

    def forecast(self, probe: Tensor, now: Moment) -> list[Tensor] | None:
        weights, error = self.forecaster.forecast(probe)
        return self.forecaster.results(weights) if self._affords(error, now) else None

    def skipped(self, now: Moment, probe: Tensor | None, denoised: Tensor) -> None:
        self._skipped.append((now, probe, denoised.clone()))

    def restart(self) -> None:
        self.forecaster, self._skipped = Forecaster(), []

    def ran(self, step: Step, results: list[Tensor]) -> Tensor | float:
        """Returns how far the latent lies from where the skipped steps should have taken it."""
        self.forecaster.learn(step, results)
        skipped, self._skipped = self._skipped, []
        self._error, self._earlier_skips = 0.0, len(skipped)
        owed: Tensor | float = 0.0
        for then, _, denoised in skipped if self.is_on_schedule and self.forecaster.is_smooth else ():
            owed = owed + (self.forecaster.hindsight(then.steps_left) - denoised) * then.pull
        return owed

    def _affords(self, slope_error: float, now: Moment) -> bool:
        error = self._error + slope_error * now.reach
        if self.may_skip(now) and error < now.level.budget * now.slack:
            self._error = error
            return True
        return False
