"""Forecasts the deep blocks' result from their last full steps, and tells how wrong that was.

The *probe* is a sample of what enters the deep blocks. Some mix of the earlier probes comes closest to
this step's, and the same mix of the earlier results is the forecast. What the mix leaves over is the
*miss*. Each full step shows how much error a miss causes on this model, so no model needs calibrating.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_SAMPLE_SIZE = 1 << 13
# A miss this close to the whole move shows an SDE sampler's noise. Its error stays in the picture, so it counts more.
_ROUGH_MISS, _ROUGH_PENALTY = 0.8, 10.0


@dataclass(frozen=True)
class Step:
    time: int  # In steps.
    probe: Tensor
    denoised: Tensor
    slope: Tensor  # The direction in which the sampler moves.


class Forecaster:
    """Looks ahead along a line through two full steps, since a curve overshoots, and back along a curve of three."""

    def __init__(self) -> None:
        self.is_smooth = False
        self._steps: collections.deque[Step] = collections.deque(maxlen=3)
        self._results: collections.deque[list[Tensor]] = collections.deque(maxlen=2)
        self._error_per_miss = self._curvature = math.inf

    @property
    def has_estimate(self) -> bool:
        return len(self._steps) == self._steps.maxlen

    def learn(self, step: Step, results: list[Tensor]) -> None:
        if len(self._steps) > 1:
            recent = list(self._steps)[-2:]
            weights, miss, self.is_smooth = self._fit(step.probe)
            self.is_smooth &= len({each.time for each in (*recent, step)}) == 3
            slopes, slope = [sample(old.slope) for old in recent], sample(step.slope)
            self._error_per_miss = float((slope - mix(slopes, weights)).norm()) / miss if miss else math.inf
            if self.is_smooth:
                error = float((slope - mix(slopes, _through(recent, step.time))).norm())
                self._curvature = error / _spread(recent, step.time)
        self._steps.append(step)
        self._results.append(results)

    def forecast(self, probe: Tensor) -> tuple[list[float], float]:
        """The weights for `results`, and the expected length of the error in a sample of the slope."""
        weights, miss, is_smooth = self._fit(probe)
        error = miss * self._error_per_miss * (1 if is_smooth else _ROUGH_PENALTY)
        return weights, math.inf if math.isnan(error) else error

    def results(self, weights: Sequence[float] = ()) -> list[Tensor]:
        """Without weights, the latest."""
        return [mix(history, weights) for history in zip(*self._results, strict=True)]

    def slope_at(self, time: int) -> tuple[Tensor | None, float]:
        """By the clock alone, with its expected error."""
        if not self.is_smooth:
            return None, math.inf
        recent = list(self._steps)[-2:]
        return mix([step.slope for step in recent], _through(recent, time)), self._curvature * _spread(recent, time)

    def hindsight(self, time: int) -> Tensor:
        """The denoised latent of a step before the latest full one, on a smooth path."""
        return mix([step.denoised for step in self._steps], _through(self._steps, time))

    def _fit(self, probe: Tensor) -> tuple[list[float], float, bool]:
        """The older step's weight, the miss, and whether the probe has kept its course."""
        if len(self._steps) < 2:
            return [], math.inf, False
        back, move = self._steps[-2].probe - self._steps[-1].probe, probe - self._steps[-1].probe
        weight = float(back.dot(move) / back.dot(back))
        miss = float((move - weight * back).norm())
        return ([weight], miss, miss <= _ROUGH_MISS * float(move.norm())) if miss < math.inf else ([], math.inf, False)


def _through(steps: Sequence[Step], time: int) -> list[float]:
    """Lagrange's weights, for each step but the last."""
    times = [step.time for step in steps]
    return [math.prod((time - other) / (own - other) for other in times if other != own) for own in times[:-1]]


def _spread(steps: Sequence[Step], time: int) -> float:
    """A line's error grows with this."""
    return abs(math.prod(time - step.time for step in steps))


def mix(tensors: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """The last tensor, moved towards each other one by its weight. Differences cannot overflow half precision."""
    result = tensors[-1].clone()
    for tensor, weight in zip(tensors, weights, strict=False):
        result.add_(tensor - tensors[-1], alpha=weight)
    return result


def sample(tensor: Tensor) -> Tensor:
    flat = tensor.flatten()
    stride = max(1, len(flat) // _SAMPLE_SIZE)
    while math.gcd(stride, len(flat)) > 1:  # Or it would see only some of the channels.
        stride += 1
    return flat[::stride].to(torch.float32, copy=True)
