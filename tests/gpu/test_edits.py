"""LoRA, checkpoint and ControlNet swaps on a GPU, in runs long enough to be replayed."""

import pytest

from tools import models
from tools.prompts import node, with_lora
from tools.scenes import controlled, load, sample, texts

STEPS = 6


def small(variant="bare"):
    return models.checkpoint("sd15-small", variant=variant)


def run(model, conditions=None, **settings):
    return sample(model, conditions, **{"steps": STEPS, "cfg": 3.0, **settings})


def plain(speed):
    return run(speed(load()))


def with_loras(*loras, model=lambda dtype: load()):
    def workflow(speed):
        patched = model(getattr(speed, "dtype", "bfloat16"))
        for name, strength in loras:
            patched = with_lora(patched, name, strength)
        return run(speed(patched))

    return workflow


def test_a_lora_under_dynamic_vram(judge):
    """There `.weight` lacks the LoRA."""
    lora = models.lora(small())
    judge.matches(with_loras((lora, 1.0)), unlike=plain)
    assert not judge.has_gpu or "prepared for dynamic VRAM" in judge.server.log.read_text(errors="replace")
    for workflow in (with_loras((lora, 0.5)), plain):
        gain = judge.matches(workflow, unlike=with_loras((lora, 1.0)), compiles=0)
        assert gain.replays >= STEPS - 3, judge.texts[-1]
        assert gain.graph_replays > 0 or not judge.has_gpu, judge.texts[-1]


def test_lora_edits_and_a_restart_compile_nothing(judge):
    first, second = models.lora(small()), models.lora(small(), rank=16, seed=1)
    judge.matches(plain)
    for loras in ([(second, 1.0)], [(first, 1.0), (second, 1.0)]):
        judge.matches(with_loras(*loras), unlike=with_loras((first, 1.0)), compiles=0)
    for kind in ("loha", "lokr", "dora"):
        judge.matches(with_loras((models.lora(small(), kind), 2.0)), unlike=plain, compiles=0)
    judge.matches(lambda speed: run(with_lora(speed(load()), first)), unlike=plain, compiles=0)
    before = judge.run(plain).tensors()
    judge.server.restart()
    assert judge.matches(plain, unlike=with_loras((first, 1.0)), compiles=0).disk_hits > 0
    assert judge.run(plain).tensors().equal(before)


def test_checkpoint_swaps(judge):
    def other(speed):
        return run(speed(load(seed=1)))

    def v_prediction(speed):
        return run(speed(node("ModelSamplingDiscrete", model=load(seed=1), sampling="v_prediction", zsnr=False)))

    judge.matches(plain)
    judge.matches(other, unlike=plain, compiles=0)
    judge.matches(v_prediction, unlike=other, compiles=0)
    judge.matches(lambda speed: run(speed(load("sd15-wide"))), unlike=plain)
    judge.matches(plain, compiles=0)
    judge.matches(lambda speed: [plain(speed), other(speed)], compiles=0)


def test_control_net_edits(judge):
    first, second = models.control_net(small()), models.control_net(small(), seed=1)

    def net(speed, name):
        return speed.control(node("ControlNetLoader", control_net_name=name))

    def control(name=first, **settings):
        return lambda speed: run(speed(load()), controlled(net(speed, name), **settings))

    def chained(speed):
        return run(speed(load()), controlled(net(speed, second), controlled(net(speed, first)), hint=1))

    judge.matches(control(), unlike=plain)
    for edit in (control(strength=0.3), control(strength=0.0), control(hint=1), control(end=0.1), chained):
        judge.matches(edit, unlike=control(), compiles=0)
    assert judge.matches(control(), unlike=plain, compiles=0).replays > STEPS
    judge.matches(control(models.control_lora(small())), unlike=plain)


def test_image_prompt_weight_and_sigma_range(judge):
    def patched(**inputs):
        return lambda speed: run(node("ImagePromptPatch", model=speed(load()), **inputs))

    judge.matches(patched(weight=3.0), unlike=plain)
    judge.matches(patched(weight=1.0), unlike=patched(weight=3.0), compiles=0)
    judge.matches(patched(weight=3.0, sigma_above=20.0), unlike=patched(weight=3.0), compiles=0)


LOADERS = {
    "cast on the fly": lambda dtype: node("LoadAs", name=small(), stored="float16", computed=dtype),
    "fp8": lambda dtype: node("LoadAs", name=small("fp8"), stored="float8_e4m3fn", computed=dtype),
    "scaled fp8": lambda dtype: load(variant="scaled-fp8"),
    "own tensor class": lambda dtype: node("LoadPacked", name=small()),
}


def assert_a_lora_survives_an_unload(judge, model):
    workflows = [with_loras(*loras, model=model) for loras in ([], *([(models.lora(small()), s)] for s in (1.0, 0.5)))]
    judge.matches(workflows[0])
    judge.matches(workflows[1], unlike=workflows[0], compiles=0)
    judge.server.free()
    judge.matches(workflows[2], unlike=workflows[1], compiles=0)


@pytest.mark.parametrize("loader", LOADERS)
def test_cast_and_quantised_weights(judge_with, loader):
    flags = ["--disable-dynamic-vram"] * (loader == "own tensor class")  # Such loaders bring their own patcher.
    assert_a_lora_survives_an_unload(judge_with(*flags), LOADERS[loader])


@pytest.mark.parametrize("flags", ["--novram", "--disable-dynamic-vram", "--reserve-vram 1000"])
def test_low_vram(real_gpu, judge_with, flags):
    assert_a_lora_survives_an_unload(judge_with(*flags.split()), lambda dtype: load())


@pytest.mark.parametrize("attention", ["pytorch", "split", "quad"])
def test_a_model_near_overflow_on_each_attention(judge_with, attention):
    judge = judge_with(f"--use-{attention}-cross-attention")
    for batch in (1, 2):
        judge.matches(lambda speed, batch=batch: run(speed(load(variant="hot")), batch=batch, cfg=1.0))


@pytest.mark.parametrize("family", ["sdxl", "flux", "wan"])
def test_other_families(judge, family):
    def workflow(speed):
        return run(speed(load(f"{family}-small")), texts(family), family=family)

    judge.matches(workflow)
    assert judge.matches(workflow, compiles=0).replays >= STEPS - 1, judge.texts[-1]


def test_vae(judge):
    def decode(seed):
        latent, vae = node("SeededLatent", seed=seed, shape="1 4 16 16"), node("VAELoader", vae_name=models.vae())
        return lambda speed: node("ImageAsLatent", image=node("VAEDecode", samples=latent, vae=speed.vae(vae)))

    replays = [judge.matches(decode(seed), unlike=decode(seed + 1)).replays for seed in range(6)]
    assert replays[-1] == 1, judge.texts[-1]
