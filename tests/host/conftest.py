import json

import pytest

from tools.prompts import fresh_prompt
from tools.scenes import Speed
from tools.server import relative_error

TOLERANCE = 1e-4


class Judge:
    """Compares workflows, given as functions of a `Speed`, with and without Slipstream."""

    def __init__(self, server, stock_results, engine="aten"):
        self.server = server
        self.engine = engine
        self.speed = Speed(engine=engine, first_run="wait")
        self._stock_results = stock_results

    def prompt(self, workflow, speed):
        outputs = workflow(speed)
        return fresh_prompt(*(outputs if isinstance(outputs, list) else [outputs]))

    def run(self, workflow, speed=None):
        self.result = self.server.run(self.prompt(workflow, speed or self.speed))
        return self.result.tensors()

    def stock(self, workflow):
        key = repr(workflow(Speed()))
        if key not in self._stock_results:
            self._stock_results[key] = self.run(workflow, Speed())
        return self._stock_results[key]

    def matches(self, workflow, unlike=None, compiles=None, split=False):
        """Stock's result, from compiled code. `unlike` is a workflow whose stock result must differ."""
        self.server.gained()
        ours = self.run(workflow)
        texts = self.result.node_texts
        gain = self.server.gained()
        stock = self.stock(workflow)
        assert stock.isfinite().all()
        assert relative_error(ours, stock) <= TOLERANCE
        if unlike is not None:
            assert relative_error(self.stock(unlike), stock) > 30 * TOLERANCE, "the edit changes nothing"
        assert gain.calls[self.engine] > 0, json.dumps(gain.calls)
        assert not gain.fallbacks
        assert (gain.calls["eager"] > 0) == split, (gain.splits, texts)
        assert compiles is None or gain.compiles == compiles
        self.texts = texts
        return gain


@pytest.fixture(scope="session")
def stock_results():
    return {}


@pytest.fixture
def judge(server, stock_results, engine):
    return Judge(server, stock_results, engine)


@pytest.fixture
def aten_judge(server, stock_results):
    return Judge(server, stock_results)


@pytest.fixture
def judge_for(stock_results):
    """For a test that starts its own server."""
    return lambda server, engine="aten": Judge(server, stock_results, engine)
