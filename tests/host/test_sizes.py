"""No size compiles again, apart from one more graph for a batch of 1."""

import pytest

from tools.scenes import load, sample, texts


def test_prompt_lengths_widths_batches_and_cfg(judge):
    def workflow(length=77, **settings):
        return lambda speed: sample(speed(load()), texts(length=length), **{"size": (64, 64), "steps": 1} | settings)

    judge.matches(workflow())
    batch_of_one = workflow(cfg=1.0)
    regions = judge.matches(batch_of_one, unlike=workflow()).compiled_calls
    edits = [
        *(workflow(length=77 * chunks) for chunks in range(1, 13)),
        *(workflow(size=(width, 64)) for width in (512, 544, 520)),
        *(workflow(batch=batch, cfg=cfg) for batch in (1, 2, 3, 4, 9) for cfg in (1.0, 7.0)),
    ]
    for edit in edits:
        assert judge.matches(edit, compiles=0).compiled_calls >= regions
    # The second round reuses OneFlow's plans too, as far as their cache reaches.
    assert judge.matches(edits[-1], compiles=0).plans == 0


@pytest.mark.parametrize("family", ["sdxl", "flux", "wan"])
def test_other_families(judge, family):
    def workflow(length, **settings):
        return lambda speed: sample(speed(load(f"{family}-small")), texts(family, length), family, steps=1, **settings)

    judge.matches(workflow(77, size=(64, 64)))
    judge.matches(workflow(20, size=(104, 72), batch=2, frames=3), compiles=0)
