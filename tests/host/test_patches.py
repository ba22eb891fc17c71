"""Other nodes' patches give stock's result, and leave the untouched layers compiled."""

import pytest

from tools import models
from tools.prompts import node, with_freeu
from tools.scenes import load, sample, texts
from tools.server import PromptError


def plain(speed):
    return sample(speed(load()))


def patched(class_type, **inputs):
    return lambda speed: sample(node(class_type, model=speed(load()), **inputs))


def lora():
    return models.lora(models.checkpoint("sd15-small"), "attention")


def test_freeu_added_edited_and_removed(judge):
    def without(speed):
        return sample(speed(load("sd15-wide")))

    def freeu(b2):
        return lambda speed: sample(with_freeu(speed(load("sd15-wide")), b2=b2))

    judge.matches(without)
    judge.matches(freeu(1.4), unlike=without)
    judge.matches(freeu(2.0), unlike=freeu(1.4), compiles=0)
    judge.matches(without, unlike=freeu(2.0), compiles=0)


def test_image_prompt_weight_and_sigma_range(judge):
    full = patched("ImagePromptPatch", weight=1.0)
    judge.matches(full, unlike=plain, split=True)
    assert any("a patch replaces its attention" in text for text in judge.texts)
    assert any("a patch replaces its attention" in split["reason"] for split in judge.server.status()["splits"])
    judge.matches(patched("ImagePromptPatch", weight=0.3), unlike=full, compiles=0, split=True)
    judge.matches(patched("ImagePromptPatch", weight=1.0, sigma_above=20.0), unlike=full, compiles=0, split=True)
    judge.matches(plain)


@pytest.mark.parametrize(
    ("class_type", "first", "second", "split"),
    [
        ("PerturbedAttentionGuidance", {"scale": 3.0}, {"scale": 9.0}, True),
        ("SelfAttentionGuidance", {"scale": 2.0, "blur_sigma": 2.0}, {"scale": -2.0, "blur_sigma": 2.0}, True),
        ("AttentionOverride", {"sharpness": 2.0}, {"sharpness": 0.5}, True),
        ("FunctionWrapper", {"gain": 0.5}, {"gain": 0.8}, False),
        ("WeightsChangedMidRun", {"gain": 4.0}, {"gain": 0.25}, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_patch_and_its_edit(judge, class_type, first, second, split):
    def workflow(inputs):
        return lambda speed: sample(node(class_type, model=speed(load()), **inputs), scheduler="simple")

    judge.matches(workflow(first), unlike=lambda speed: sample(load(), scheduler="simple"), split=split)
    judge.matches(workflow(second), unlike=workflow(first), compiles=0, split=split)


def test_options_written_by_a_block_reach_later_patches(judge):
    judge.matches(patched("ActivationShapePatch"), unlike=plain)


def test_bypass_lora(judge):
    full = patched("LoraLoaderBypassModelOnly", lora_name=lora(), strength_model=1.0)
    judge.matches(full, unlike=plain, split=True)
    half = patched("LoraLoaderBypassModelOnly", lora_name=lora(), strength_model=0.5)
    judge.matches(half, unlike=full, compiles=0, split=True)
    judge.matches(plain, unlike=full)


def test_scheduled_lora_on_the_positive_prompt_only(judge):
    def scheduled(late_strength):
        keyframes = node("CreateHookKeyframe", strength_mult=1.0, start_percent=0.0)
        keyframes = node("CreateHookKeyframe", strength_mult=late_strength, start_percent=0.3, prev_hook_kf=keyframes)
        name = models.lora(models.checkpoint("sd15-small"))
        hooks = node("CreateHookLoraModelOnly", lora_name=name, strength_model=1.0)
        hooks = node("SetHookKeyframes", hooks=hooks, hook_kf=keyframes)
        positive, negative = texts()
        positive = node(
            "ConditioningSetProperties", cond_NEW=positive, strength=1.0, set_cond_area="default", hooks=hooks
        )
        return lambda speed: sample(speed(load()), (positive, negative), steps=3)

    judge.matches(scheduled(1.0), unlike=lambda speed: sample(load(), steps=3))
    judge.matches(scheduled(-1.0), unlike=scheduled(1.0), compiles=0)


def test_dit_block_replacement(judge):
    def flux(gain):
        def workflow(speed):
            return sample(node("BlockReplacement", model=speed(load("flux-small")), gain=gain), family="flux")

        return workflow

    judge.matches(flux(0.5), unlike=flux(0.0))
    judge.matches(flux(1.0), unlike=flux(0.5), compiles=0)


def test_easycache(judge):
    def cached(threshold):
        settings = {"reuse_threshold": threshold, "start_percent": 0.1, "end_percent": 0.95, "verbose": False}
        return lambda speed: sample(node("EasyCache", model=speed(load()), **settings), steps=8)

    judge.matches(cached(3.0), unlike=cached(0.0))


def test_an_error_in_a_patch_reaches_the_user_unchanged(aten_judge):
    with pytest.raises(PromptError, match=r"^the patch's own words\n"):
        aten_judge.run(patched("FailingPatch", message="the patch's own words"))
    aten_judge.matches(plain)
