"""The nodes' toggles, errors and status, and their place among other nodes."""

import pytest
import safetensors.torch

from tools import models
from tools.prompts import node, prompt_for, with_lora
from tools.scenes import Speed, load, sample
from tools.server import PromptError, Server, relative_error


def plain(speed):
    return sample(speed(load()))


def test_status_has_every_documented_field(server):
    status = server.status()
    assert set(status) == {
        "engines",
        "compiles",
        "plans",
        "disk_hits",
        "pending",
        "calls",
        "skipped_steps",
        "replays",
        "graph_replays",
        "fallbacks",
        "splits",
    }
    assert set(status["calls"]) == {"oneflow", "inductor", "triton", "aten", "eager"}
    assert status["engines"]["aten"] == {"available": True, "reason": None}


def test_oneflow_builds_plans_for_a_new_size(server, judge_for, oneflow):
    gain = judge_for(server, "oneflow").matches(lambda speed: sample(speed(load()), size=(48, 80)))
    assert gain.plans > 0
    assert gain.calls["oneflow"] == gain.compiled_calls


def test_disabled_or_bypassed_is_stock_bit_for_bit(aten_judge):
    stock = aten_judge.stock(plain)
    aten_judge.matches(plain)
    for speed in (Speed(enabled=False), Speed()):
        aten_judge.server.gained()
        assert aten_judge.run(plain, speed).equal(stock)
        assert sum(aten_judge.server.gained().calls.values()) == 0


def test_waiting_gives_the_same_bits_each_time_with_an_sde_sampler(judge):
    def workflow(speed):
        return sample(speed(load()), sampler_name="dpmpp_2m_sde", size=(96, 64))

    calls = judge.matches(workflow).compiled_calls
    assert f" on {judge.engine}" in judge.texts[-1] and "(100% compiled)" in judge.texts[-1]
    assert judge.run(workflow).equal(judge.run(workflow))
    assert judge.server.gained().compiled_calls == 2 * calls


def test_twice_in_a_chain(judge):
    calls = judge.matches(plain).calls
    assert judge.matches(lambda speed: sample(speed(speed(load()))), compiles=0).calls == calls


@pytest.mark.parametrize("ours_first", [True, False])
def test_with_torch_compile_model(judge, ours_first):
    def workflow(speed):
        if not speed.toggles:
            return plain(speed)
        compiled = node("TorchCompileModel", model=speed(load()) if ours_first else load(), backend="inductor")
        return sample(compiled if ours_first else speed(compiled))

    judge.matches(workflow)
    assert any("TorchCompileModel is skipped" in text for text in judge.texts)


def test_merging_and_saving_give_stock_tensors(judge):
    def saved(speed, prefix):
        model = speed(with_lora(load(), models.lora(models.checkpoint("sd15-small"))))
        judge.run(lambda _: sample(model))
        merged = node("ModelMergeSimple", model1=model, model2=speed(load(seed=1)), ratio=0.5)
        judge.server.run(prompt_for(node("ModelSave", model=merged, filename_prefix=prefix)))
        return safetensors.torch.load_file(next((judge.server.folder / "output").glob(f"{prefix}*.safetensors")))

    ours, stock = saved(judge.speed, f"ours-{judge.engine}"), saved(Speed(), f"stock-{judge.engine}")
    assert list(ours) == list(stock)
    assert all(ours[name].equal(stock[name]) for name in stock)


def test_an_unknown_engine_is_refused_with_the_choices(aten_judge):
    with pytest.raises(PromptError, match=r"tensorrt.*auto.*oneflow.*inductor.*aten"):
        aten_judge.run(plain, Speed(engine="tensorrt"))


def test_an_input_of_the_wrong_type_is_named(aten_judge):
    def workflow(speed):
        return sample(speed(node("Again", value=node("SeededImage", seed=0), nonce="")))

    with pytest.raises(PromptError, match="input model must be a ModelPatcher, not Tensor"):
        aten_judge.run(workflow)


def test_without_oneflow_or_a_compiler(tmp_path, judge_for):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['oneflow'] = None\n")
    environment = {"PYTHONPATH": str(tmp_path), "CXX": "no-such-compiler", "SLIPSTREAM_CACHE_DIR": ""}
    with Server([models.FOLDER], environment=environment, pack_name="slip stream é.v1") as server:
        judge = judge_for(server)
        engines = server.status()["engines"]
        assert [engine["available"] for engine in engines.values()] == [False, False, False, True]
        with pytest.raises(PromptError, match=r"OneFlow is not installed.*pip install oneflow==0\.9\.0"):
            judge.run(plain, Speed(engine="oneflow"))
        with pytest.raises(PromptError, match=r"needs a C\+\+ compiler"):
            judge.run(plain, Speed(engine="inductor"))

        assert relative_error(judge.run(plain, Speed(enabled=True)), judge.stock(plain)) < 1e-4
        gain = server.gained()
        assert gain.calls["aten"] > 0 and not gain.fallbacks
        assert server.status()["pending"] == 0
        assert list((server.folder / "user/__slipstream").glob("*.slip"))
