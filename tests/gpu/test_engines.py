"""Each engine and each method on the card itself. The Triton kernels' own tests also use a card if there is one."""

import pytest
import torch

from comfyui_slipstream.modules.engines.kernels import half
from tools.scenes import Speed, load, sample
from tools.server import relative_error


@pytest.mark.parametrize("name", ["aten", "inductor", "oneflow"])
def test_a_named_engine(real_gpu, judge_with, name):
    judge = judge_with("--fp16-unet", environment={})
    if reason := judge.server.status()["engines"][name]["reason"]:
        pytest.skip(reason)
    judge.speed = Speed(engine=name, first_run="wait")
    for _ in range(2):
        gain = judge.matches(lambda speed: sample(speed(load("flux-small")), family="flux", steps=6))
    assert gain.calls[name] > 0 and gain.replays == 6
    assert (gain.graph_replays > 0) == (name != "oneflow"), judge.texts[-1]


def test_auto_takes_the_triton_kernels(real_gpu, judge):
    assert judge.matches(lambda speed: sample(speed(load()), size=(512, 512))).calls["triton"] > 0


@pytest.mark.parametrize("width", [40, 64, 128, 160, 512])
def test_every_attention_that_may_be_chosen(real_gpu, width):
    joined = torch.randn(2, 1100, 3, 4, width, device="cuda").half()
    tensors = [part.transpose(1, 2) for part in joined.unbind(2)]
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in tensors))
    results = [half._ATTENTION[name](*tensors, None) for name in half._usable_attention(*tensors)]
    for result in (*results, half.attention(*tensors, None)):
        assert result.transpose(1, 2).is_contiguous() and relative_error(result, expected) < 2e-3
