"""LoRA, checkpoint and ControlNet swaps through the HTTP API, on every engine."""

import pytest

from tools import models
from tools.prompts import node, with_lora
from tools.scenes import Speed, controlled, load, sample, texts


def small():
    return models.checkpoint("sd15-small")


def plain(speed):
    return sample(speed(load()))


def lora_before(*loras):
    def workflow(speed):
        model = load()
        for name, strength in loras:
            model = with_lora(model, name, strength)
        return sample(speed(model))

    return workflow


def control(name, steps=2, **settings):
    def workflow(speed):
        control_net = speed.control(node("ControlNetLoader", control_net_name=name))
        return sample(speed(load()), controlled(control_net, **settings), steps=steps)

    return workflow


def test_lora_edits_and_a_restart_compile_nothing(judge):
    first, second = models.lora(small()), models.lora(small(), rank=16, seed=1)
    with_first = lora_before((first, 1.0))
    judge.matches(with_first, unlike=plain)

    judge.matches(plain, unlike=with_first, compiles=0)
    for loras in ([(second, 1.0)], [(first, 0.5)], [(first, 1.0), (second, 1.0)]):
        judge.matches(lora_before(*loras), unlike=with_first, compiles=0)
    for kind in ("loha", "lokr", "dora"):
        judge.matches(lora_before((models.lora(small(), kind), 1.0)), unlike=plain, compiles=0)
    judge.matches(lambda speed: sample(with_lora(speed(load()), first)), unlike=plain, compiles=0)

    judge.server.restart()
    assert judge.matches(plain, unlike=with_first, compiles=0).disk_hits > 0


def test_lora_swap_at_a_size_that_uses_every_derived_weight(judge):
    def large(*loras):
        return lambda speed: sample(speed(with_lora(load(), *loras) if loras else load()), size=(256, 256), steps=1)

    judge.matches(large())
    judge.matches(large(models.lora(small())), unlike=large(), compiles=0)
    judge.matches(large(), compiles=0)


def test_checkpoint_swaps(judge):
    def other(speed):
        return sample(speed(load(seed=1)))

    def v_prediction(speed):
        return sample(speed(node("ModelSamplingDiscrete", model=load(seed=1), sampling="v_prediction", zsnr=False)))

    judge.matches(plain)
    judge.matches(other, unlike=plain, compiles=0)
    judge.matches(v_prediction, unlike=other, compiles=0)
    judge.matches(lambda speed: sample(speed(load("sd15-wide"))), unlike=plain)
    judge.matches(plain, compiles=0)
    judge.matches(lambda speed: [plain(speed), other(speed)], compiles=0)


def test_control_net_edits(judge):
    first, second = models.control_net(small()), models.control_net(small(), seed=1)
    alone = judge.matches(plain).compiled_calls
    assert judge.matches(control(first), unlike=plain).compiled_calls > 1.5 * alone

    judge.matches(control(first, strength=0.3), unlike=control(first), compiles=0)
    judge.matches(control(first, strength=0.0), unlike=control(first), compiles=0)
    judge.matches(control(first), unlike=plain, compiles=0)
    judge.matches(control(first, hint=1), unlike=control(first), compiles=0)
    judge.matches(control(first, end=0.2, steps=3), unlike=control(first, steps=3), compiles=0)
    judge.matches(control(second), unlike=control(first), compiles=0)

    def chained(speed):
        nets = [speed.control(node("ControlNetLoader", control_net_name=name)) for name in (first, second)]
        return sample(speed(load()), controlled(nets[1], controlled(nets[0]), hint=1))

    assert judge.matches(chained, unlike=control(first), compiles=0).compiled_calls > 2 * alone


@pytest.mark.parametrize("route", ["convert", "copy"])
def test_another_pack_converts_or_copies_our_control_net(aten_judge, route):
    def workflow(speed, halve=True):
        control_net = speed.control(node("ControlNetLoader", control_net_name=models.control_net(small())))
        conditions = controlled(control_net)
        return sample(
            load(), [node("HalveControl", conditioning=c, route=route) for c in conditions] if halve else conditions
        )

    aten_judge.matches(workflow, unlike=lambda speed: workflow(speed, halve=False))


def test_control_lora(judge):
    alone = judge.matches(plain).compiled_calls
    first = control(models.control_lora(small()))
    assert judge.matches(first, unlike=plain).compiled_calls > 1.5 * alone
    judge.matches(control(models.control_lora(small(), seed=1)), unlike=first, compiles=0)


def test_t2i_adapter(aten_judge):
    def adapted(strength):
        def workflow(speed):
            adapter = speed.control(node("ControlNetLoader", control_net_name=models.t2i_adapter()))
            return sample(load("sdxl-small"), controlled(adapter, texts("sdxl"), strength=strength), "sdxl")

        return workflow

    aten_judge.matches(adapted(1.0), unlike=adapted(0.0), split=True)  # Its pooling blocks set an attribute.
    aten_judge.matches(adapted(0.3), unlike=adapted(1.0), compiles=0, split=True)


@pytest.mark.parametrize("enabled", [True, False])
def test_loaders(aten_judge, enabled):
    name = models.control_net(small())

    def loaded(speed):
        model = node("SlipstreamCheckpointLoader", ckpt_name=small(), **speed.toggles)
        return sample(model, controlled(node("SlipstreamControlNetLoader", control_net_name=name, **speed.toggles)))

    aten_judge.server.gained()
    expected = aten_judge.run(control(name), Speed(engine="aten", enabled=enabled))
    calls = aten_judge.server.gained().calls
    assert aten_judge.run(loaded, Speed(engine="aten", enabled=enabled)).equal(expected)
    assert aten_judge.server.gained().calls == calls
    assert (calls["aten"] > 0) == enabled
