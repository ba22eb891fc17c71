"""The step cache's forecast."""

import itertools
import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from comfyui_slipstream.modules.host.step_cache.forecast import Forecaster, Step, mix, sample
from tools.server import relative_error


def along(curve):
    """A probe, a latent and a slope that all follow `curve` in time, each in its own directions."""
    directions = torch.randn(3, len(curve(0)), 500, generator=torch.Generator().manual_seed(0))
    return lambda time: Step(time, *torch.tensor(curve(float(time))) @ directions)


def taught(at, times):
    forecaster = Forecaster()
    for time in times:
        forecaster.learn(at(time), [at(time).denoised])
    return forecaster


@given(st.lists(st.integers(1, 5), min_size=4, max_size=4))
def test_a_line_is_forecast_and_a_parabola_seen_in_hindsight_at_any_spacing(gaps):
    first, second, third, fourth = itertools.accumulate(gaps)
    line, parabola = along(lambda time: [1.0, time]), along(lambda time: [1.0, time, time**2])
    forecaster = taught(line, [first, second, third])
    (result,) = forecaster.results(forecaster.forecast(line(fourth).probe)[0])
    assert relative_error(result, line(fourth).denoised) < 1e-4
    assert relative_error(forecaster.slope_at(fourth)[0], line(fourth).slope) < 1e-4
    assert relative_error(taught(parabola, [first, second, fourth]).hindsight(third), parabola(third).denoised) < 1e-4


def test_a_random_walk_is_not_smooth():
    forecaster = taught(along(lambda time: [float(time >= step) for step in range(4)]), [0, 1, 2])
    assert not forecaster.is_smooth and forecaster.slope_at(3) == (None, math.inf)


def test_the_expected_errors_are_near_the_true_ones_and_unknown_at_first():
    at = along(lambda time: [math.sin(time * k / 10) / k for k in range(1, 6)])
    assert [taught(at, times).forecast(at(3).probe)[1] for times in ([0], [0, 1])] == [math.inf] * 2
    forecaster = taught(at, [4, 5, 6])
    weights, expected = forecaster.forecast(at(8).probe)
    for slope, error in ((mix([at(5).slope, at(6).slope], weights), expected), forecaster.slope_at(8)):
        assert 0.6 < error / (slope - at(8).slope).norm() < 1.6
    assert forecaster.forecast(at(8).probe * math.nan)[1] == math.inf


def test_mixing_large_halves_does_not_overflow():
    steps = [torch.tensor([value], dtype=torch.float16) for value in (60000, 60032)]
    assert mix(steps, [-2.0]).item() == 60096


def test_a_sample_sees_every_channel():
    channels = torch.arange(256.0).expand(4, 1024, 256)
    assert len(sample(channels).unique()) == 256
