"""Every way in which ComfyUI holds weights gives stock's result, with a LoRA and across an unload."""

import pytest

from tools import models
from tools.prompts import node, with_lora
from tools.scenes import load, sample
from tools.server import relative_error


def small(variant="bare"):
    return models.checkpoint("sd15-small", variant=variant)


LOADERS = {
    "cast on the fly": lambda: node("LoadAs", name=small(), stored="float16", computed="float32"),
    "low VRAM": lambda: node("LoadLowVram", name=small()),
    "updated in place": lambda: node("LoadInPlace", name=small()),
    "weight wrapper": lambda: node(
        "WeightWrapper", model=load(seed=2), key="input_blocks.1.0.in_layers.2.weight", gain=3.0
    ),
    "fp8": lambda: node("LoadAs", name=small("fp8"), stored="float8_e4m3fn"),
    "scaled fp8": lambda: load(variant="scaled-fp8"),
    "own tensor class": lambda: node("LoadPacked", name=small()),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_lora_and_unload(judge, loader):
    def workflow(strength):
        model = LOADERS[loader]()
        return lambda speed: sample(speed(with_lora(model, models.lora(small()), strength) if strength else model))

    split = loader == "own tensor class"
    judge.matches(workflow(0), split=split)
    judge.matches(workflow(1.0), unlike=workflow(0), compiles=0, split=split)
    judge.server.request("/free", {"unload_models": True})
    judge.matches(workflow(0.5), unlike=workflow(1.0), compiles=0, split=split)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_as_close_to_float32_as_stock_is(aten_judge, dtype):
    def workflow(stored):
        return lambda speed: sample(
            speed(node("LoadAs", name=small(), stored=stored, computed=stored)), size=(64, 64), steps=5
        )

    exact, stock = aten_judge.stock(workflow("float32")), aten_judge.stock(workflow(dtype))
    assert stock.isfinite().all()
    aten_judge.server.gained()
    ours = aten_judge.run(workflow(dtype))
    gain = aten_judge.server.gained()
    assert gain.calls["aten"] > 0 and gain.replays > 0
    assert 0 < relative_error(ours, exact) <= 1.5 * relative_error(stock, exact)
