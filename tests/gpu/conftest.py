"""These tests need an NVIDIA card. SLIPSTREAM_REHEARSE=1 runs them on the CPU in bfloat16, to test the tests."""

import contextlib
import os

import pytest
import torch

from tools import models
from tools.bench.contenders import FLOAT32
from tools.prompts import fresh_prompt
from tools.scenes import Speed
from tools.server import Server, relative_error

HAS_GPU = torch.cuda.is_available()
# Without Inductor, whose compiles would take most of the time. `test_engines.py` has it.
QUICK = {"CXX": "none"}


@pytest.fixture(scope="session", autouse=True)
def gpu_or_rehearsal():
    if not HAS_GPU and not os.environ.get("SLIPSTREAM_REHEARSE"):
        pytest.skip("there is no NVIDIA card")


@pytest.fixture
def real_gpu():
    if not HAS_GPU:
        pytest.skip("it cannot be rehearsed")


def start(flags=(), environment=QUICK):
    return Server([models.FOLDER], flags if HAS_GPU else ("--cpu", "--bf16-unet", "--bf16-vae", *flags), environment)


class InFloat32(Speed):
    dtype = "float32"  # For loaders that name one.


class Judge:
    """In half precision, a match is an error against float32 of at most 1.5 times stock's."""

    has_gpu = HAS_GPU

    def __init__(self, server, reference):
        self.server = server
        self.speed = Speed(first_run="wait")
        self._reference = reference
        self._exact = {}

    def run(self, workflow, speed=None, server=None, **more):
        outputs = workflow(speed or self.speed)
        prompt = fresh_prompt(*(outputs if isinstance(outputs, list) else [outputs]))
        return (server or self.server).run(prompt, **more)

    def exact(self, workflow):
        key = repr(workflow(InFloat32()))
        if key not in self._exact:
            self._exact[key] = self.run(workflow, InFloat32(), self._reference).tensors()
        return self._exact[key]

    def matches(self, workflow, unlike=None, compiles=None):
        self.server.gained()
        ours, gain = self.run(workflow), self.server.gained()
        exact, self.texts = self.exact(workflow), ours.node_texts
        stocks_error = relative_error(self.run(workflow, Speed()).tensors(), exact)
        assert relative_error(ours.tensors(), exact) <= max(1.5 * stocks_error, 1e-4)
        assert unlike is None or relative_error(self.exact(unlike), exact) > 3 * stocks_error, "the edit is too small"
        assert gain.compiled_calls > 0 and not gain.fallbacks
        assert compiles is None or gain.compiles == compiles
        return gain


@pytest.fixture(scope="session")
def reference(gpu_or_rehearsal):
    with FLOAT32.server() as server:
        yield server


@pytest.fixture(scope="session")
def judge(reference):
    """On a server with ComfyUI's default flags."""
    with start() as server:
        yield Judge(server, reference)


@pytest.fixture
def judge_with(reference):
    with contextlib.ExitStack() as servers:
        yield lambda *flags, **more: Judge(servers.enter_context(start(flags, **more)), reference)
