"""`precision`, `step_cache` and the Compare node."""

import re

import pytest

from tools import models
from tools.prompts import fresh_prompt, node, prompt_for, with_freeu, with_lora
from tools.scenes import Speed, controlled, draw, load, sample, texts, trained
from tools.server import PromptError, Server, psnr, relative_error

KINDS = ["unet", "transformer"]
CACHED = Speed(engine="aten", step_cache="medium")
EVERY_OTHER = Speed(engine="aten", step_cache="medium", cache_interval=2)


def skipping(judge, workflow, speed):
    """The result, and the number of steps that the status counts as skipped."""
    before = judge.server.status()
    result, after = judge.run(workflow, speed), judge.server.status()
    assert after["calls"]["aten"] > before["calls"]["aten"]
    return result, after["skipped_steps"] - before["skipped_steps"]


def test_both_toggles_are_off_by_default(server):
    toggles = server.request("/object_info/SlipstreamModel")["SlipstreamModel"]["input"]["optional"]
    assert [toggles[name][1]["default"] for name in ("precision", "step_cache")] == ["exact", "off"]


@pytest.mark.parametrize("kind", KINDS)
def test_quality_at_a_lower_precision(aten_judge, kind, precision):
    def workflow(speed):
        return draw(speed(trained(kind)), seed=200, batch=4, steps=10)

    ours = aten_judge.run(workflow, Speed(engine="aten", precision=precision))
    assert "changes nothing" not in aten_judge.result.node_texts[-1]
    assert {"fast": 35, "8bit": 30}[precision] < psnr(ours, aten_judge.stock(workflow), 4).mean() < 90


@pytest.mark.parametrize("kind", KINDS)
def test_quality_with_the_step_cache(aten_judge, kind):
    def workflow(speed):
        return draw(speed(trained(kind)), seed=200, batch=4)

    runs = [skipping(aten_judge, workflow, Speed(engine="aten", step_cache=x)) for x in ("light", "medium", "strong")]
    (_, light), (pictures, medium), (_, strong) = runs
    assert 0 < light < medium <= strong and medium >= 15
    assert psnr(pictures, aten_judge.stock(workflow), 4).mean() > 30


@pytest.mark.parametrize("sampler", ["euler", "dpmpp_2m_sde"])
def test_the_status_tells_the_true_calls_and_skips(aten_judge, sampler):
    def workflow(speed):
        return draw(speed(trained("transformer")), steps=12, sampler_name=sampler)

    per_step, rest = divmod(aten_judge.matches(workflow).compiled_calls, 12)
    aten_judge.server.gained()
    ours, skipped = skipping(aten_judge, workflow, CACHED)
    deep_blocks, calls = 8, aten_judge.server.gained().compiled_calls
    # The other calls are whole passes without the deep blocks: one to check them, and at most one for each skip.
    shallow_passes, odd = divmod(calls - (12 - skipped) * per_step, per_step - deep_blocks)
    assert (rest, odd) == (0, 0) and 1 <= shallow_passes <= 1 + skipped
    assert f"in {skipped} of 12 steps" in aten_judge.result.node_texts[-1]
    assert psnr(ours, aten_judge.stock(workflow)) > 30
    assert skipped > 0 or sampler != "euler"


@pytest.mark.parametrize("sampler", ["dpmpp_2m", "heun", "dpm_2", "uni_pc"])
def test_other_samplers(aten_judge, sampler):
    def workflow(speed):
        return draw(speed(trained("transformer")), seed=5, batch=2, steps=16, sampler_name=sampler)

    ours, skipped = skipping(aten_judge, workflow, CACHED)
    assert 0 < skipped < 16 and psnr(ours, aten_judge.stock(workflow), 2).mean() > 30


@pytest.mark.parametrize("level", ["light", "medium", "strong"])
def test_a_four_step_run_is_left_whole(aten_judge, level):
    def workflow(speed):
        return draw(speed(trained("transformer")), steps=4)

    ours, skipped = skipping(aten_judge, workflow, Speed(engine="aten", step_cache=level))
    assert "skips nothing in a run of under 7 steps" in aten_judge.result.node_texts[-1]
    assert skipped == 0 and ours.equal(aten_judge.run(workflow))


def separate_calls(model, seed):
    """Prompts of these two lengths are not batched."""
    conditions = [node("SeededText", seed=seed + n, length=n, width=64, pooled=64) for n in (5, 7)]
    return node(
        "KSampler", **draw(model, seed, steps=12).inputs | {"positive": conditions[0], "negative": conditions[1]}
    )


def then_larger(model, seed):
    larger = node("LatentUpscaleBy", samples=draw(model, seed, steps=12), upscale_method="bilinear", scale_by=1.5)
    return node("KSampler", **draw(model, seed, steps=12, denoise=0.5).inputs | {"latent_image": larger})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "scene",
    [lambda model, seed: draw(model, seed, batch=2, steps=12), separate_calls, then_larger],
    ids=["batch", "separate", "larger"],
)
def test_no_state_leaks_between_runs(aten_judge, kind, scene):
    def x(speed):
        return scene(speed(trained(kind)), 1)

    def interrupt(event, data):
        if event == "progress" and data["value"] >= 6:
            aten_judge.server.request("/interrupt", {})

    speed, stock = Speed(engine="aten", step_cache="strong", precision="8bit"), aten_judge.stock(x)
    first, skipped = skipping(aten_judge, x, speed)
    aten_judge.run(lambda speed: scene(speed(trained(kind)), 2), speed)
    assert aten_judge.server.run(fresh_prompt(draw(speed(trained(kind)), 2, steps=300)), interrupt).was_interrupted
    assert skipped > 0 and aten_judge.run(x, speed).equal(first) and not first.equal(stock)
    assert aten_judge.run(x, Speed()).equal(stock)


def edited(lora=None, strength=1.0, control=None, end=1.0, patch=lambda model: model):
    def workflow(speed):
        name, model, conditions = models.checkpoint("sd15-small"), speed(load()), texts()
        model = model if lora is None else with_lora(model, models.lora(name, lora), strength)
        if control is not None:
            shared = Speed(**{key: speed.toggles[key] for key in ("engine", "precision") if key in speed.toggles})
            loaded = shared.control(node("ControlNetLoader", control_net_name=models.control_net(name)))
            conditions = controlled(loaded, strength=control, end=end)
        return sample(patch(model), conditions, size=(64, 64), steps=4)

    return workflow


def test_swaps_with_both_toggles_equal_a_fresh_server(aten_judge, judge_for):
    speed = Speed(**EVERY_OTHER.toggles, precision="8bit")
    edits = [
        *(edited("lora"), edited(), edited("lora", 0.5), edited("loha"), edited("dora")),
        *(edited(control=1.0), edited(control=0.3), edited(control=1.0, end=0.5)),
        *(edited(patch=lambda model, w=w: node("ImagePromptPatch", model=model, weight=w)) for w in (1.0, 0.4)),
    ]
    results, compiles = [], []
    for workflow in edits:
        aten_judge.server.gained()
        result, skipped = skipping(aten_judge, workflow, speed)
        compiles.append(aten_judge.server.gained().compiles)
        assert skipped > 0, (len(results), aten_judge.result.node_texts[-2:])
        assert all(relative_error(result, other) > 3e-3 for other in results)
        results.append(result)
    assert compiles[1:5] + compiles[6:8] + compiles[9:] == [0] * 7
    with Server([models.FOLDER]) as fresh:
        for workflow, result in reversed(list(zip(edits, results, strict=True))):
            assert judge_for(fresh).run(workflow, speed).equal(result)
            fresh.free()


@pytest.mark.parametrize(
    "patch",
    [
        lambda model: node("PerturbedAttentionGuidance", model=model, scale=12.0),
        lambda model: node("SelfAttentionGuidance", model=model, scale=3.0, blur_sigma=2.0),
        lambda model: node(
            "PatchModelAddDownscale", model=model, block_number=3, downscale_factor=2.0, start_percent=0.0,
            end_percent=0.35, downscale_after_skip=True, downscale_method="bicubic", upscale_method="bicubic",
        ),
        lambda model: node("BlockReplacement", model=model, gain=0.3),
    ],
    ids=["pag", "sag", "deep shrink", "dit"],
)  # fmt: skip
def test_patches_stay_applied(aten_judge, patch):
    model = trained("transformer" if patch(None).class_type == "BlockReplacement" else "unet")

    def workflow(speed):
        return draw(patch(speed(model)), steps=20)

    ours, skipped = skipping(aten_judge, workflow, Speed(engine="aten", step_cache="light"))
    unpatched = aten_judge.stock(lambda speed: draw(model, steps=20))
    assert skipped > 0 and psnr(ours, aten_judge.stock(workflow)) > psnr(ours, unpatched) + 6


def test_a_chained_control_net_that_ends_restarts_the_history(aten_judge):
    def workflow(speed, end):
        loaded = node("ControlNetLoader", control_net_name=models.control_net(models.checkpoint("sd15-small")))
        return sample(speed(load()), controlled(loaded, controlled(loaded), hint=1, end=end), size=(32, 32), steps=4)

    assert [skipping(aten_judge, lambda s, end=end: workflow(s, end), EVERY_OTHER)[1] for end in (1.0, 0.2)] == [2, 1]


def test_with_a_patch_the_model_is_called_at_every_step(aten_judge):
    def workflow(speed):
        return draw(node("BlockReplacement", model=speed(trained("transformer")), gain=0.1), steps=20)

    per_step = aten_judge.matches(workflow).compiled_calls // 20
    aten_judge.server.gained()
    _, skipped = skipping(aten_judge, workflow, CACHED)
    assert skipped > 5 and aten_judge.server.gained().compiled_calls == 21 * per_step - (skipped + 1) * 8


def test_freeu_stays_applied(aten_judge):
    def workflow(speed, patch=with_freeu):
        return sample(patch(speed(load("sd15-wide"))), size=(64, 64), steps=6, cfg=1.0)

    ours, skipped = skipping(aten_judge, workflow, EVERY_OTHER)
    unpatched = aten_judge.run(lambda speed: workflow(speed, lambda model: model), EVERY_OTHER)
    assert skipped == 3 and ours.isfinite().all() and relative_error(ours, unpatched) > 3e-3


def test_a_patch_that_reads_the_deep_blocks_turns_the_cache_off(aten_judge):
    def workflow(speed):
        return draw(node("DeepShortcut", model=speed(trained("unet"))), steps=8)

    ours, skipped = skipping(aten_judge, workflow, EVERY_OTHER)
    assert "step_cache is off, since" in aten_judge.result.node_texts[-1]
    assert skipped == 0 and relative_error(ours, aten_judge.stock(workflow)) < 1e-4


def test_a_toggle_that_cannot_help_says_so(aten_judge, oneflow):
    def workflow(speed):
        return sample(speed(load("flux-small")), family="flux", size=(32, 32))

    ours = aten_judge.run(workflow, Speed(engine="oneflow", precision="fast", cache_interval=3))
    text = aten_judge.result.node_texts[-1]
    assert "Precision fast changes nothing here: OneFlow" in text and "cache_interval does nothing" in text
    assert relative_error(ours, aten_judge.stock(workflow)) < 1e-4
    with pytest.raises(PromptError, match=r"4bit.*exact.*fast.*8bit"):
        aten_judge.run(workflow, Speed(precision="4bit"))
    aten_judge.server.wait_until_compiled()


def test_compare_reports_what_separate_runs_give(aten_judge):
    def workflow(speed):
        return draw(speed(trained("transformer")), steps=20)

    # The node upstream must stand aside for the stock half.
    inputs = workflow(Speed(engine="aten", precision="8bit")).inputs
    compared = node("SlipstreamCompare", **inputs, vae=node("VAELoader", vae_name="pixel_space"), **CACHED.toggles)
    result = aten_judge.server.run(prompt_for(compared) | fresh_prompt(node("ImageAsLatent", image=compared[2])))
    found = re.search(
        r"Stock \S+ s, Slipstream \S+ s: \S+x as fast.\nPSNR (\S+) dB, SSIM (\S+),", result.node_texts[-1]
    )
    ours, stock = aten_judge.run(workflow, CACHED), aten_judge.stock(workflow)
    assert float(found[1]) == pytest.approx(float(psnr(ours, stock)), abs=0.06) and 0.9 < float(found[2]) <= 1
    difference = ((ours.clamp(-1, 1) - stock.clamp(-1, 1)).abs() * 4).clamp(max=1).view(3, -1).t().flatten()
    assert relative_error(result.tensors(), difference) < 1e-2
    assert any(path.suffix == ".png" and path.exists() for path in result.files)
