"""A broken engine or a changed ComfyUI costs one message, and never a prompt."""

import os

import pytest

from tools import models
from tools.scenes import Speed, load, sample
from tools.server import Server, relative_error

FAULTS = {"fails": "raise ImportError('libcudnn.so.8 is missing')", "aborts": "import os; os.abort()"}


def flux(speed):
    return sample(speed(load("flux-small")), family="flux", size=(32, 32))


def lenient(tmp_path, **environment):
    return Server([models.FOLDER], environment={"SLIPSTREAM_STRICT": "0", "PYTHONPATH": str(tmp_path), **environment})


def assert_one_message(server, judge, engine, cause):
    for _ in range(2):
        assert relative_error(judge.run(flux, Speed(engine=engine, first_run="wait")), judge.stock(flux)) < 1e-4
    status = server.status()
    assert [entry["region"] for entry in status["fallbacks"]] == [engine] and status["pending"] == 0
    assert cause in status["fallbacks"][0]["reason"] and cause in judge.result.node_texts[-1]
    assert status["calls"]["aten"] > 0 and not status["engines"][engine]["available"]
    assert server.log.read_text().count("does not work here") == 1


@pytest.mark.parametrize(("fault", "cause"), [("fails", "libcudnn.so.8 is missing"), ("aborts", "its process ended")])
def test_a_broken_oneflow(tmp_path, judge_for, fault, cause):
    tries = tmp_path / "tries"
    (tmp_path / "oneflow.py").write_text(f"with open({str(tries)!r}, 'a') as file: file.write('x')\n{FAULTS[fault]}")
    with lenient(tmp_path) as server:
        assert_one_message(server, judge_for(server), "oneflow", cause)
        assert "pip install oneflow" in server.status()["engines"]["oneflow"]["reason"]
    assert tries.read_text() == "xx", "one graph, and one trivial graph to tell whose fault it is"


def test_oneflow_crashing_in_the_middle_of_a_run_changes_nothing(server, judge_for, oneflow):
    def kill_it(kind, data):
        for child in server.process.children() if kind == "progress" and not killed else ():
            if "--urgent" in child.cmdline():
                child.kill()
                killed.append(child)

    def workflow(speed):
        return sample(speed(load("flux-small")), family="flux", size=(32, 32), steps=40)

    judge, killed = judge_for(server, "oneflow"), []
    judge.matches(flux)
    result = server.run(judge.prompt(workflow, judge.speed), kill_it)
    gain = server.gained()
    assert killed and gain.plans > 0 and gain.calls["oneflow"] > 0 and not gain.fallbacks
    assert relative_error(result.tensors(), judge.stock(workflow)) < 1e-4


@pytest.mark.skipif(os.name != "posix", reason="its compiler is a shell script")
def test_a_compiler_that_hangs(tmp_path, judge_for):
    compiler = tmp_path / "compiler"
    compiler.write_text("#!/bin/sh\nexec sleep 1000\n")
    compiler.chmod(0o755)
    variables = {"CXX": str(compiler), "SLIPSTREAM_COMPILE_SECONDS": "8", "SLIPSTREAM_CACHE_DIR": str(tmp_path / "new")}
    with lenient(tmp_path, **variables) as server:
        assert_one_message(server, judge_for(server), "inductor", "it took more than 8 s")
        assert not server.process.children(recursive=True)


def test_a_changed_host_gives_stock_and_one_message(tmp_path, judge_for):
    server = lenient(tmp_path)
    # An earlier pack changes the host, as a new release might.
    (server.pack / "__init__.py").write_text(
        "import comfy.ops\ndel comfy.ops.uncast_bias_weight\n"
        + (server.pack / "__init__.py").read_text().partition("annotations")[2]
    )
    with server:
        judge = judge_for(server)
        assert judge.run(flux).equal(judge.run(flux, Speed()))
        judge.run(flux, Speed(engine="auto"))
        assert (
            "uncast_bias_weight" in judge.result.node_texts[-1] and "Update Slipstream" in judge.result.node_texts[-1]
        )
        assert len(server.status()["fallbacks"]) == 1 and not any(server.status()["calls"].values())
        assert server.log.read_text().count("is not as Slipstream expects") == 1
