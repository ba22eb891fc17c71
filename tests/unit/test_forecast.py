"""The step cache's forecast."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from comfyui_slipstream.modules.host.step_cache.forecast import Forecaster, Step, mix, sample
from tools.server import relative_error


def along(curve):
    """A probe, a latent and a slope that all follow `curve` in time, each in its own directions."""
    directions = torch.randn(3, len(curve(0)), 500, generator=torch.Generator().manual_seed(0))
    return lambda time: Step(*torch.tensor(curve(time)) @ directions)


def taught(at, times):
    forecaster = Forecaster()
    for time in times:
        forecaster.learn(at(time), [at(time).denoised])
    return forecaster


@given(st.lists(st.floats(0.3, 1), min_size=4, max_size=4))
def test_a_line_is_forecast_and_a_parabola_seen_in_hindsight_at_any_spacing(gaps):
    first, second, skipped, third = torch.tensor(gaps).cumsum(0).tolist()
    line, parabola = along(lambda time: [1.0, time]), along(lambda time: [1.0, time, time**2])
    forecaster = taught(line, [first, second])
    (result,) = forecaster.results(forecaster.forecast(line(third).probe)[0])
    assert relative_error(result, line(third).denoised) < 1e-3
    better = taught(parabola, [first, second, third]).hindsight(parabola(skipped).probe)
    assert relative_error(better, parabola(skipped).denoised) < 1e-2


def test_a_random_walk_gives_no_hindsight():
    at = along(lambda time: [float(time >= step) for step in range(4)])
    assert taught(at, [0, 1, 3]).hindsight(at(2).probe) is None


def test_the_expected_error_is_near_the_true_one_and_unknown_at_first():
    at = along(lambda time: [math.sin(time * k) / k for k in range(1, 6)])
    assert [taught(at, times).forecast(at(0.6).probe)[1] for times in ([0.0], [0.0, 0.2])] == [math.inf] * 2
    forecaster = taught(at, [0.0, 0.2, 0.4])
    weights, expected = forecaster.forecast(at(0.6).probe)
    assert 0.7 < expected / (mix([at(0.2).slope, at(0.4).slope], weights) - at(0.6).slope).norm() < 1.4
    assert forecaster.forecast(at(0.6).probe * math.nan)[1] == math.inf


def test_mixing_large_halves_does_not_overflow():
    steps = [torch.tensor([value], dtype=torch.float16) for value in (60000, 60032)]
    assert mix(steps, [-2.0]).item() == 60096


def test_a_sample_sees_every_channel():
    channels = torch.arange(256.0).expand(4, 1024, 256)
    assert len(sample(channels).unique()) == 256
