"""Compiling never holds up sampling or Cancel, and never outlives the server."""

import time

import psutil

from tools import models
from tools.scenes import Speed, load, sample
from tools.server import Server, relative_error


def flux(speed):
    return sample(speed(load("flux-small")), family="flux", steps=3)


def test_auto_starts_on_aten_then_measures_and_remembers(tmp_path, judge_for, inductor):
    with Server([models.FOLDER], environment={"SLIPSTREAM_CACHE_DIR": str(tmp_path)}) as server:
        judge, defaults = judge_for(server), Speed(enabled=True)
        assert relative_error(judge.run(flux, defaults), judge.stock(flux)) < 1e-4
        assert server.status()["pending"] > 0
        first = server.gained()
        assert first.calls["aten"] == first.compiled_calls > 0

        server.wait_until_compiled()
        server.restart()
        for speed in (defaults, Speed(engine="inductor")):
            assert relative_error(judge.run(flux, speed), judge.stock(flux)) < 1e-4
            gain = server.gained()
            assert (gain.compiles, gain.fallbacks, server.status()["pending"]) == (0, [], 0)
        assert gain.calls["inductor"] > 0


def test_cancel_while_waiting_then_kill_the_server(tmp_path, judge_for, inductor):
    with Server([models.FOLDER], environment={"SLIPSTREAM_CACHE_DIR": str(tmp_path)}) as server:
        judge = judge_for(server, "inductor")

        def cancel_when_compiling(kind, data):
            if kind == "text" and data.startswith("Compiling"):
                server.request("/interrupt", {})

        assert server.run(judge.prompt(flux, judge.speed), cancel_when_compiling).was_interrupted
        assert server.status()["pending"] > 0, "the prompt ended only once the compile had"
        children = server.process.children(recursive=True)
        assert children
        judge_for(server).matches(flux)

        server.stop()
        deadline = time.monotonic() + 60
        while any(map(is_alive, children)) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not any(map(is_alive, children))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
