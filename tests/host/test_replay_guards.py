"""A replay notices whatever changes behind its back, and holds nothing for long. In this process, on a real Flux.

Only a GPU has CUDA graphs and dynamic VRAM. Here stand-ins for the driver check our side of each.
"""

import contextlib
import ctypes
import gc
import importlib
import time
import weakref
from unittest import mock

import pytest
import torch

from comfyui_slipstream.modules.runtime.executable import Executable
from comfyui_slipstream.modules.runtime.replay import contest, cuda_graph, holdings, playback
from comfyui_slipstream.modules.runtime.run import current
from comfyui_slipstream.modules.runtime.settings import Settings
from tools import models
from tools.architectures import ARCHITECTURES
from tools.architectures.entry import Inputs
from tools.imports import import_host
from tools.server import relative_error


@pytest.fixture(autouse=True)
def in_a_sampler():
    import_host()
    with torch.inference_mode():
        yield


def new_session(settings=None):
    return importlib.import_module("comfyui_slipstream.modules.host.session").Session(
        settings or Settings("aten", "wait"), None
    )


class Sampling:
    def __init__(self, name="flux"):
        self.architecture = ARCHITECTURES[name]
        self.model, self.session, self.step = self.architecture.build(), new_session(), 0

    def call(self):
        (x, timestep, *rest), kwargs = self.architecture.inputs(Inputs(0))
        return self.model(x + self.step / 9, timestep * 0.9**self.step, *rest, **kwargs)

    def ours(self):
        with self.session.serving(self.model):
            return self.call()

    def steps(self, count):
        """Gives how many were replayed. Every result is held until the end."""
        before, pairs = self.session.summary.tally.replays.total(), []
        for _ in range(count):
            self.step += 1
            pairs.append((self.ours(), self.call()))
        assert all(relative_error(*pair) < 1e-4 for pair in pairs)
        return self.session.summary.tally.replays.total() - before

    def settled(self):
        self.steps(4)
        assert self.steps(2) == 2
        return self

    def next_run(self):
        self.session.close()
        self.session = new_session()


def scale_the_embedding(model, patch):
    flux = importlib.import_module("comfy.ldm.flux.model")
    embed = flux.timestep_embedding
    patch.setattr(flux, "timestep_embedding", lambda *args, **kwargs: embed(*args, **kwargs) * 2)


def scale_the_rotation_inside_blocks(model, patch):
    math = importlib.import_module("comfy.ldm.flux.math")
    patch.setattr(math, "apply_rope", lambda q, k, pe: (q, k))


CHANGES = {
    "attribute": lambda model, patch: setattr(model.pe_embedder, "theta", 3),
    "global": scale_the_embedding,
    "global of a block": scale_the_rotation_inside_blocks,
    "hook": lambda model, patch: model.img_in.register_forward_hook(lambda module, args, result: result * 2),
    "new weight": lambda model, patch: setattr(model.txt_in, "weight", torch.nn.Parameter(-model.txt_in.weight, False)),
    "moved weight": lambda model, patch: setattr(model.txt_in.weight, "data", -model.txt_in.weight),
    "written weight": lambda model, patch: model.txt_in.weight.data.neg_(),
    "written bias": lambda model, patch: model.txt_in.bias.data.mul_(30),
    "fewer blocks": lambda model, patch: model.single_blocks.pop(0),
    "weight function": lambda model, patch: setattr(model.txt_in, "weight_function", [torch.neg]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps_shows_at_once(change, monkeypatch):
    sampling = Sampling().settled()
    before = sampling.call()
    CHANGES[change](sampling.model, monkeypatch)
    assert relative_error(sampling.call(), before) > 3e-3
    assert relative_error(sampling.ours(), sampling.call()) < 1e-4
    sampling.steps(4)


def test_another_packs_code_with_a_step_counter_is_never_replayed():
    sampling, calls = Sampling(), iter(range(100))
    original = sampling.model.forward_orig
    sampling.model.forward_orig = lambda *args, **kwargs: original(*args, **kwargs) * (1 + next(calls) // 2)
    assert sampling.steps(6) == 0
    assert "another pack's code" in sampling.session.summary.tally.replay_obstacle


def test_steady_work_from_weights_of_mixed_types():
    sampling = Sampling()
    layer = sampling.model.txt_in
    layer.weight, layer.comfy_cast_weights = torch.nn.Parameter(layer.weight.to(torch.float8_e4m3fn), False), True
    sampling.settled()


def test_weights_that_were_shared_and_no_longer_are():
    sampling = Sampling()
    first, second = (block.linear1 for block in sampling.model.single_blocks[:2])
    own, second.weight = second.weight, first.weight
    sampling.settled().next_run()
    second.weight = own
    sampling.settled()


def test_a_replay_takes_from_the_control_lists_as_the_model_does():
    sampling = Sampling("sd15")
    arguments = sampling.architecture.inputs(Inputs(0))
    for _ in range(6):
        control = {"middle": [torch.ones(1), torch.ones(1)]}
        left = control["middle"][:1]
        with sampling.session.serving(sampling.model):
            sampling.model(*arguments[0], context=arguments[1]["context"], control=control, transformer_options={})
        assert list(map(id, control["middle"])) == list(map(id, left))
    assert sampling.session.summary.tally.replays.total() == 2


@pytest.mark.parametrize("seconds", ["0", "0.00001"])
def test_a_call_that_takes_too_long_is_not_recorded(seconds, monkeypatch):
    monkeypatch.setenv("SLIPSTREAM_REPLAY_SECONDS", seconds)
    assert Sampling().steps(6) == 0


@pytest.mark.parametrize(("our_seconds", "is_left_to_stock"), [(0.01, False), (0.1, True)])
def test_a_model_that_is_not_replayed_runs_as_stock_if_that_is_faster(
    our_seconds, is_left_to_stock, monkeypatch, gained
):
    monkeypatch.setenv("SLIPSTREAM_REPLAY_SECONDS", "0")
    monkeypatch.setattr(contest, "timed", lambda call, tensors: (call(), our_seconds if current.run else 0.05))
    monkeypatch.setattr(Executable, "select", lambda *args: "aten")
    sampling = Sampling()
    sampling.session = new_session(Settings())
    sampling.steps(14)
    gained()
    sampling.steps(1)
    assert (gained().compiled_calls == 0) == is_left_to_stock
    assert ("faster without compiled blocks" in "".join(sampling.session.summary.tally.reasons)) == is_left_to_stock


def test_a_wrong_replay_fails_its_first_use_check(monkeypatch, gained):
    monkeypatch.delenv("SLIPSTREAM_STRICT")
    replay = playback.Playback.__call__
    monkeypatch.setattr(playback.Playback, "__call__", lambda *args: [x * 1.01 for x in replay(*args)])
    assert Sampling().steps(7) == 0
    assert "its replay failed the first-use check" in gained().fallbacks[0]


@pytest.mark.parametrize("end", ["close", "silence", "unload"])
def test_nothing_outlives_the_run_and_the_model_can_go(end, monkeypatch):
    """After Cancel, ComfyUI never tells a ControlNet that its run is over."""
    sampling = Sampling().settled()
    held = [
        weakref.ref(each) for state in holdings.of(sampling.session._run).values() for each in state.playbacks.values()
    ]
    held += [weakref.ref(sampling.model), weakref.ref(sampling.model.img_in.weight)]
    if end == "close":
        sampling.session.close()
    elif end == "unload":
        importlib.import_module(type(sampling.session).__module__).release_on_unload(None, True)
    else:
        monkeypatch.setattr(holdings, "_SILENT_SECONDS", 0.0)
    del sampling
    deadline = time.monotonic() + (30 if end == "silence" else 0)
    while gc.collect() >= 0 and any(each() is not None for each in held) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert [each() for each in held] == [None] * 3


class Graph:
    """As a CUDA graph, it repeats its work on the very tensors that it was made with."""

    def __init__(self, work, device):
        self.replay = work


class BrokenGraph(Graph):
    def __init__(self, work, device):
        raise RuntimeError("operation not permitted when stream is capturing")


class StaleGraph(Graph):
    def __init__(self, work, device):
        self.replay = lambda: None


@pytest.mark.parametrize("graph", [Graph, BrokenGraph, StaleGraph])
def test_a_graph_gets_each_steps_inputs_and_a_faulty_one_is_dropped(graph, monkeypatch, gained):
    monkeypatch.delenv("SLIPSTREAM_STRICT")
    monkeypatch.setattr(cuda_graph, "is_possible", lambda device: True)
    monkeypatch.setattr(cuda_graph, "CudaGraph", graph)
    sampling = Sampling()
    assert sampling.steps(9) >= 3
    sampling.next_run()
    assert sampling.steps(4) == 4
    gain, text = gained(), "\n".join(sampling.session.summary.lines())
    assert (gain.graph_replays > 0, len(gain.fallbacks)) == ((True, 0) if graph is Graph else (False, 1))
    assert ("3 from a CUDA graph" if graph is Graph else "No CUDA graph: its replay failed") in text


def test_nothing_is_held_where_the_host_has_no_memory_to_spare(monkeypatch):
    monkeypatch.setattr("comfy.model_management.minimum_inference_memory", lambda: 1 << 50)
    monkeypatch.setattr(cuda_graph, "is_possible", lambda device: True)
    sampling = Sampling().settled()
    (only,) = [each for state in holdings.of(sampling.session._run).values() for each in state.playbacks.values()]
    assert not only._hoisted and only._graph is None
    assert "No CUDA graph: too little memory is free." in "\n".join(sampling.session.summary.lines())


def test_the_host_reserves_memory_for_the_step_cache():
    from comfy import model_management, sample, sd

    from comfyui_slipstream.modules.host.model import speed_up

    model, latent = (
        sd.load_diffusion_model(str(models.FOLDER / "diffusion_models" / models.diffusion_model("flux-small"))),
        torch.ones(1, 16, 8, 8),
    )
    text = [[torch.ones(1, 4, 4096), {"pooled_output": torch.ones(1, 768)}]]
    with mock.patch.object(model_management, "load_models_gpu", wraps=model_management.load_models_gpu) as loads:
        for step_cache in ("off", "light"):
            patched = speed_up(model, Settings("aten", step_cache=step_cache))
            sample.sample(patched, latent, 1, 1.0, "euler", "simple", text, text, latent, disable_pbar=True)
    without, with_cache = (call.kwargs["minimum_memory_required"] for call in loads.call_args_list)
    assert with_cache == pytest.approx(1.5 * without)


class AddressSpace:
    """As comfy_aimdo's: a page's serial number grows each time that it is mapped, and pins are counted."""

    PAGE = 1 << 20

    def __init__(self):
        self.serials, self.pins, self.faults, self.is_full = [1] * 64, 0, 0, False

    def fault(self, start, size):
        self.faults += 1
        if not self.is_full:
            self.pins += 1
            serials = self.serials[start // self.PAGE : (start + size - 1) // self.PAGE + 1]
            return (ctypes.c_uint32 * len(serials))(*serials)

    def unpin(self, start, size):
        self.pins -= 1


def test_dynamic_vram_gives_the_paged_in_weights_for_as_long_as_they_stay():
    from comfy.ops import disable_weight_init

    from comfyui_slipstream.modules.graph.blueprint import Structure
    from comfyui_slipstream.modules.host.session import Comfy

    host, space = Comfy(lambda: None), AddressSpace()
    layers = [disable_weight_init.Linear(4, 4) for _ in range(4)]
    for index, layer in enumerate(layers):
        layer._v = space, index * space.PAGE, space.PAGE - 256
        layer._v_weight, layer._v_bias, layer._v_signature = torch.ones(4, 4), torch.ones(4), (ctypes.c_uint32 * 1)(1)
    layers[3]._v_signature = None  # As after a change of LoRA.

    def bound():
        return host.residence(
            [Structure(torch.nn.Sequential(*layers[:2]), host), *(Structure(x, host) for x in layers[2:])]
        )

    def is_in_place(residence):
        with residence.held() as answer:
            return answer

    expected = [*(x for layer in layers[:3] for x in (layer._v_weight, layer._v_bias)), *layers[3].parameters()]
    residence = bound()
    assert list(map(id, residence.weights)) == list(map(id, expected))
    space.faults = 0
    with residence.held() as answer:
        assert (answer, space.pins, space.faults) == (True, 1, 1)

    changes = [
        mock.patch.object(space, "serials", [1, 2, 1, 1]),
        mock.patch.object(space, "is_full", True),
        mock.patch.object(layers[0], "_v_signature", None),
        mock.patch.object(layers[2], "_v_weight", torch.ones(4, 4)),
    ]
    for change in changes:
        with contextlib.ExitStack() as changed:
            assert is_in_place(residence)
            changed.enter_context(change)
            assert not is_in_place(residence)
    space.serials[1] = 2
    assert bound().weights[2] is layers[1].weight
    assert space.pins == 0
