"""Whole model calls are replayed through the HTTP API, and every edit still shows."""

import itertools

import pytest

from tools import models
from tools.prompts import node, with_freeu, with_lora
from tools.scenes import Speed, controlled, draw, load, sample, texts, trained
from tools.server import Server

STEPS = 6


def small(model, conditions=None, **settings):
    return sample(model, conditions, **{"size": (64, 64), "steps": STEPS, **settings})


def plain(speed):
    return small(speed(load()))


def replayed(judge, workflow, **expected):
    judge.run(workflow)  # By its end, this form of call has been recorded and checked.
    return judge.matches(workflow, **expected).replays


def test_a_replay_gives_the_bits_of_a_run_without_one(judge):
    def workflow(speed):
        return sample(speed(load("flux-small")), texts("flux", 9), "flux", (48, 80), steps=STEPS, cfg=1.0)

    judge.server.gained()
    expected, first = judge.run(workflow), judge.server.gained()
    assert first.replays < STEPS
    again = judge.matches(workflow)
    assert (again.replays, again.calls) == (STEPS, first.calls)
    assert f"Replayed {STEPS} model calls." in judge.texts[-1]
    assert judge.run(workflow).equal(expected)


def test_edits_need_no_new_recording(aten_judge):
    lora = models.lora(models.checkpoint("sd15-small"))
    assert replayed(aten_judge, plain) == STEPS
    edits = [
        lambda speed: small(speed(with_lora(load(), lora))),
        lambda speed: small(speed(load()), texts()[::-1]),
        lambda speed: small(speed(load()), seed=2, steps=STEPS + 1),
    ]
    for edit in edits:
        assert aten_judge.matches(edit, unlike=plain, compiles=0).replays >= STEPS


def test_a_control_net_is_replayed_too(aten_judge):
    name = models.control_net(models.checkpoint("sd15-small"))

    def control(**settings):
        net = node("ControlNetLoader", control_net_name=name)
        return lambda speed: small(speed(load()), controlled(speed.control(net), **settings))

    assert replayed(aten_judge, control(), unlike=plain) == 2 * STEPS
    assert aten_judge.matches(control(hint=1), unlike=control()).replays == 2 * STEPS
    assert aten_judge.matches(control(end=0.5), unlike=control()).replays > STEPS


def test_a_prompt_that_changes_mid_run_is_not_hoisted_for_good(aten_judge):
    def switching(speed):
        (first, negative), second = texts(), node("SeededText", seed=30)
        parts = [
            node("ConditioningSetTimestepRange", conditioning=text, start=start, end=end)
            for text, start, end in ((first, 0.0, 0.3), (second, 0.3, 1.0))
        ]
        return small(
            speed(load()), (node("ConditioningCombine", conditioning_1=parts[0], conditioning_2=parts[1]), negative)
        )

    assert replayed(aten_judge, switching, unlike=plain) == STEPS


def test_weights_written_mid_run_reach_the_hoisted_keys_and_values(aten_judge):
    def workflow(speed):
        return small(node("WeightsChangedMidRun", model=speed(load()), gain=4.0, after_step=2))

    assert replayed(aten_judge, workflow, unlike=plain) == STEPS


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (with_freeu, "a patch runs inside it"),
        (lambda model: node("CopiedInput", model=model), "a patch runs inside it"),
        (lambda model: node("WeightWrapper", model=model, key="out.2.weight", gain=2.0), "applied to its weights"),
    ],
    ids=["FreeU", "wrapper", "weight wrapper"],
)
def test_the_node_says_why_a_model_is_not_replayed(aten_judge, edit, reason):
    assert replayed(aten_judge, plain) == STEPS
    assert aten_judge.matches(lambda speed: small(edit(speed(load())))).replays == 0
    assert "Not replayed: " in aten_judge.texts[-1] and reason in aten_judge.texts[-1]
    aten_judge.server.free()


def test_the_step_caches_full_steps_are_replayed_with_the_same_bits(aten_judge, judge_for):
    with Server([models.FOLDER], environment={"SLIPSTREAM_REPLAY_SECONDS": "0"}) as without:
        for kind, interval in itertools.product(("unet", "transformer"), (0, 2)):

            def workflow(speed, kind=kind):
                return draw(speed(trained(kind)), steps=16)

            speed = Speed(engine="aten", step_cache="medium", cache_interval=interval)
            expected = judge_for(without).run(workflow, speed)
            assert aten_judge.run(workflow, speed).equal(expected)
            before = aten_judge.server.status()
            assert aten_judge.run(workflow, speed).equal(expected)
            skipped, replays = (aten_judge.server.status()[key] - before[key] for key in ("skipped_steps", "replays"))
            # The first step shows the way through the blocks.
            assert (skipped, replays) == (8, 7) if interval else 0 < replays < 16 - skipped < 16
        assert without.status()["replays"] == 0
