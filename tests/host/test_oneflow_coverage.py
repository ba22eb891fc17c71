"""The blocks of each named family run on OneFlow, and leave torch no arithmetic."""

import functools
import importlib

import pytest
import torch

from comfyui_slipstream.modules.engines import ENGINES
from tools.architectures import ARCHITECTURES
from tools.imports import import_host

# Left out for time. ControlNets repeat their model's blocks, and Wan's VAE splits into over a hundred graphs.
LEFT_OUT = ("controlnet", "t2i_adapter", "svd_vae", "wan_vae")
NAMED = [name for name, entry in ARCHITECTURES.items() if entry.is_named and not name.startswith(LEFT_OUT)]
# Besides views, torch may count positions, which reads no tensor.
EXCEPTIONS = {"aten.arange.default", "aten.arange.start"}


def is_view(name):
    return functools.reduce(getattr, name.split("."), torch.ops).is_view


@pytest.fixture
def plans(oneflow):
    import_host()
    module = importlib.import_module("comfyui_slipstream.modules.engines.oneflow.plans")
    module.release()
    yield module
    module.release()


@pytest.mark.parametrize("name", NAMED)
def test_a_named_family_runs_on_oneflow(plans, gained, monkeypatch, name):
    from comfyui_slipstream.modules.host.session import Session
    from comfyui_slipstream.modules.runtime.settings import Settings

    monkeypatch.setattr(plans, "_SPARE_MEMORY", 0)  # An evicted plan would hide its operators.
    monkeypatch.setattr(ENGINES["oneflow"], "can_crash", False)  # In this process, to see its plans.
    entry = ARCHITECTURES[name]
    model = entry.build()
    with torch.inference_mode():
        stock = entry.call(model, 0)
        with Session(Settings("oneflow", "wait"), None).serving(model):
            ours = entry.call(model, 0)

    gain = gained()
    for result, wanted in zip(ours, stock, strict=True):
        assert (result - wanted).norm() <= 1e-4 * wanted.norm()
    assert gain.calls["oneflow"] > 0 and not gain.fallbacks
    assert {op for op in plans.torch_operators() if not is_view(op)} <= EXCEPTIONS
