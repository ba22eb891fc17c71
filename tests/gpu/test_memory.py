"""CUDA graphs under both allocators, memory that comes back, and Cancel."""

import pytest
import torch

from comfyui_slipstream.modules.runtime.replay.cuda_graph import CudaGraph
from tools.scenes import Speed, load, sample


def model(seed, **settings):
    # This sampler holds each result across the next call.
    return lambda speed: sample(
        speed(load(seed=seed)), **{"steps": 6, "cfg": 3.0, "sampler_name": "dpmpp_2m", **settings}
    )


@pytest.mark.parametrize("allocator", ["--cuda-malloc", "--disable-cuda-malloc"])
def test_graphs_across_unloads_and_swaps(judge_with, allocator):
    judge = judge_with(*[allocator] * torch.cuda.is_available())
    for seed in (0, 1, 0):
        judge.matches(model(seed), unlike=model(1 - seed))
        gain = judge.matches(model(seed), compiles=0)
        assert gain.replays == 6 and (gain.graph_replays == 5 or not judge.has_gpu), judge.texts[-1]
        if seed:
            judge.server.free()


def test_a_broken_capture_leaves_the_card_usable(real_gpu):
    x = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError):
        CudaGraph(lambda: x.sum().item(), x.device)
    assert torch.randn(4, device="cuda").isfinite().all()
    graph = CudaGraph(lambda: x.copy_(x * 2), x.device)
    graph.replay()
    graph.replay()
    assert x.tolist() == [4] * 4


def test_memory_levels_off_and_comes_back(real_gpu, judge_with):
    def used_after(speed, count):
        for index in range(count):
            judge.run(model(index % 2, size=(512, 512)), speed)
        free, total = torch.cuda.mem_get_info()
        return total - free - before

    def used_at_rest():
        judge.server.free()
        while judge.server.process.children():  # The worker ends by itself.
            judge.server.free()
        return used_after(None, 0)

    before = 0
    before = used_after(None, 0)
    judge = judge_with()
    used_after(Speed(), 4)
    stock = used_at_rest()
    used_after(None, 2)
    used_at_rest()
    early, late = used_after(None, 6), used_after(None, 14)
    assert judge.server.gained().graph_replays > 0
    assert late < 1.1 * early and used_at_rest() < 1.1 * stock


def test_cancel_between_replays(judge):
    def cancel(kind, data):
        if kind == "progress" and data["value"] > 8:
            judge.server.request("/interrupt", {})

    judge.server.gained()
    assert judge.run(model(0, steps=10000), on_event=cancel).was_interrupted
    assert 0 < judge.server.gained().replays < 5000
    judge.matches(model(0))
