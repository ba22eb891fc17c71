"""The step cache on ComfyUI's own denoisers: a skipped step on the same input gives the same output."""

import pytest
import torch

from comfyui_slipstream.modules.host.step_cache.cache import StepCache
from comfyui_slipstream.modules.runtime.run import Host, Run, running
from comfyui_slipstream.modules.runtime.settings import Settings
from tools.architectures import ARCHITECTURES, audio, image, shapes, unets, video
from tools.imports import import_host
from tools.server import relative_error

DENOISERS = [name for group in (unets, image, video, audio, shapes) for name in group.ENTRIES]


@pytest.mark.parametrize("name", DENOISERS)
@torch.inference_mode()
def test_a_denoiser_skips_soundly(name):
    import_host()
    architecture, notes, settings = ARCHITECTURES[name], [], Settings(step_cache="medium", cache_interval=2)
    model, cache = architecture.build(), StepCache(settings, None, notes.append)

    def apply(control=None):
        return torch.cat([output.flatten() for output in architecture.call(model, 0)])

    expected, options = apply(), {"sample_sigmas": torch.tensor([1.0, 0.9, 0.8, 0.7, 0.0], dtype=torch.float64)}
    with running(Run(settings, Host())):
        for sigma in (1.0, 0.9, 0.8, 0.7):
            result = cache.call(model, apply, torch.zeros_like(expected), torch.tensor([sigma]), None, options)
            assert relative_error(result, expected) < 1e-4
    assert cache.skipped_steps > 0 and not notes
