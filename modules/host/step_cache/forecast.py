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
# Keeps the mix tame where earlier probes lie nearly on a line.
_RIDGE = 1e-5
# On a smooth path hindsight cuts the miss by far more. With an SDE sampler's noise it cannot.
_CLEAR_HINDSIGHT = 0.5
# A miss this close to the whole move shows such noise. Its error stays in the picture, so it counts more.
_ROUGH_MISS, _ROUGH_PENALTY = 0.8, 10.0


@dataclass(frozen=True)
class Step:
    probe: Tensor
    denoised: Tensor
    slope: Tensor  # A sample of the direction in which the sampler moves.


class Forecaster:
    """Looks ahead along a line through two full steps, since a curve overshoots, and back along a curve of three."""

    def __init__(self) -> None:
        self.steps: collections.deque[Step] = collections.deque(maxlen=3)
        self._results: collections.deque[list[Tensor]] = collections.deque(maxlen=2)
        self._error_per_miss = math.inf

    def learn(self, step: Step, results: list[Tensor]) -> None:
        if len(self.steps) > 1:
            recent = list(self.steps)[-2:]
            weights, miss = _fit(recent, step.probe)
            error = float((step.slope - mix([old.slope for old in recent], weights)).norm())
            self._error_per_miss = error / miss if miss else math.inf
        self.steps.append(step)
        self._results.append(results)

    def forecast(self, probe: Tensor) -> tuple[list[float], float]:
        """The weights for `results`, and the expected length of the slope's error."""
        weights, miss = _fit(list(self.steps)[-2:], probe)
        is_rough = miss > _ROUGH_MISS * float((probe - self.steps[-1].probe).norm())
        error = miss * self._error_per_miss * (_ROUGH_PENALTY if is_rough else 1)
        return weights, math.inf if math.isnan(error) else error

    def results(self, weights: Sequence[float] = ()) -> list[Tensor]:
        """Without weights, the latest."""
        return [mix(history, weights) for history in zip(*self._results, strict=True)]

    def hindsight(self, probe: Tensor) -> Tensor | None:
        """The denoised latent of a step that was skipped just before the latest full one."""
        steps = list(self.steps)
        weights, miss = _fit(steps, probe)
        is_clear = miss < _CLEAR_HINDSIGHT * _fit(steps[:-1], probe)[1]
        return mix([step.denoised for step in steps], weights) if is_clear else None


def _fit(steps: Sequence[Step], probe: Tensor) -> tuple[list[float], float]:
    """A weight for each step but the last, and the miss."""
    probes = torch.stack([*(step.probe for step in steps), probe]).cpu().double()
    moves = probes - probes[-2]
    known, wanted = moves[:-2], moves[-1]
    gram = known @ known.T
    if not (0 < gram.trace() < math.inf and wanted.norm() < math.inf):
        return [], math.inf
    weights = torch.linalg.solve(gram + _RIDGE * gram.trace() * torch.eye(len(gram)), known @ wanted)
    return weights.tolist(), float((wanted - weights @ known).norm())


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
