import os
import re
import sys
import types
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.

# By path: the pack's root must stay off sys.path, where its `nodes` would hide ComfyUI's.
sys.modules["tools"] = types.ModuleType("tools")
sys.modules["tools"].__path__ = [str(Path(__file__).parents[1] / "tools")]

from tools.imports import import_pack  # noqa: E402

import_pack()

from comfyui_slipstream.modules.engines import ENGINES  # noqa: E402
from comfyui_slipstream.modules.engines.kernels import hardware  # noqa: E402
from comfyui_slipstream.modules.runtime import status  # noqa: E402
from tools import models  # noqa: E402
from tools.server import Server  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


# Left out of the usual set, to keep CI within its time. Each runs there on another engine or family.
LONG = re.compile(
    r"""
    (beam_search|diffusers_and|control_lora|freeu_added).*\[(inductor|oneflow)\]
    | \[(inductor|oneflow)-(SelfAttentionGuidance|AttentionOverride|fp8|own\ tensor|sdxl|wan)
    | (compiled_then_plain|image_prompt|bypass_lora|dit_block|options_written|control_net_edits).*\[inductor\]
    | \[inductor-(PerturbedAttentionGuidance|scaled\ fp8)
    | prompt_lengths.*\[oneflow\]
    | runs_on_oneflow\[(svd|sd2|qwen_image|z_image|wan_i2v|sd_vae_encode)\]
    | (both_sizes|patched_family|triton_kernels_are).*\[(svd|svd_vae_decode|wan_vae_decode)\]
    | triton_kernels_are.*\[sd_vae_decode\]
    """,
    re.VERBOSE,
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if LONG.search(item.name):
            item.add_marker("long")


def require_engine(name):
    reason = ENGINES[name].missing("cpu")
    if reason and name in os.environ.get("SLIPSTREAM_REQUIRED_ENGINES", "").split():
        pytest.fail(f"{name} must be tested here: {reason}")
    if reason:
        pytest.skip(reason)
    return name


@pytest.fixture(scope="session", params=["aten", "oneflow", "inductor"])
def engine(request):
    return require_engine(request.param)


@pytest.fixture(scope="session")
def oneflow():
    return require_engine("oneflow")


@pytest.fixture(scope="session")
def inductor():
    return require_engine("inductor")


@pytest.fixture(scope="session", autouse=True)
def strict_mode_and_an_empty_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLIPSTREAM_STRICT", "1")
        patch.setenv("SLIPSTREAM_REPLAY_SECONDS", "60")  # So that no test depends on the machine's speed.
        patch.setenv("SLIPSTREAM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def server():
    with Server([models.FOLDER]) as running:
        yield running


@pytest.fixture(params=["fast", "8bit"])
def precision(request):
    if reason := hardware.lacks(request.param, torch.device("cpu")):
        pytest.skip(reason)
    return request.param


@pytest.fixture
def gained():
    """Gives a function that tells what this process's status counters gained since it was last called."""
    from tools.counters import Gains

    return Gains(status.snapshot)
