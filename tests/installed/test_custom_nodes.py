"""The pack as people put it into `custom_nodes/`."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tools import models
from tools.prompts import fresh_prompt
from tools.scenes import Speed, load, sample
from tools.server import Server, relative_error


@pytest.mark.parametrize(("way", "name"), [("clone", "ComfyUI-Slipstream"), ("zip", "Slipstream é (1)-main")])
def test_the_main_job_runs_and_no_engine_loads_before(source, tmp_path, way, name):
    server = Server([models.FOLDER], pack_name=name)
    shutil.rmtree(server.pack)
    if way == "clone":
        subprocess.run(["git", "clone", "-q", source, server.pack], check=True)
    else:
        subprocess.run(["git", "archive", "-o", tmp_path / "pack.zip", "HEAD"], cwd=source, check=True)
        shutil.unpack_archive(tmp_path / "pack.zip", server.pack)
    with server:
        scripts = [path for path in server.request("/extensions") if path.endswith("/slipstream.js")]
        assert len(scripts) == 1 and server.request(scripts[0], method="HEAD") is None
        if os.path.exists("/proc"):
            assert "oneflow" not in Path(f"/proc/{server.process.pid}/maps").read_text()
        stock, ours = (
            server.run(fresh_prompt(sample(speed(load("flux-small")), family="flux"))).tensors()
            for speed in (Speed(), Speed(engine="aten"))
        )
        assert relative_error(ours, stock) < 1e-4 and server.gained().compiled_calls > 0
