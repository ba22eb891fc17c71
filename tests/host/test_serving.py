"""Compile once and serve anywhere: warm-up, shared, read-only and damaged caches, and long use."""

import concurrent.futures
import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from tools import models, paths, soak
from tools.prompts import fresh_prompt, node, prompt_for, sampler, save_latent
from tools.scenes import Speed, load, sample, texts
from tools.server import Server, relative_error


def wan(speed):
    return sample(speed(load("wan-small")), family="wan", size=(32, 32))


def on_cache(folder, **options):
    return Server([models.FOLDER], environment={"SLIPSTREAM_CACHE_DIR": str(folder)}, **options)


def test_four_servers_compile_each_graph_once_and_a_read_only_copy_needs_nothing(tmp_path, judge_for, inductor):
    speed = Speed(engine="inductor", first_run="wait")
    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor(4) as pool:
        servers = list(pool.map(stack.enter_context, [on_cache(tmp_path / "shared") for _ in range(4)]))
        results = list(pool.map(Server.run, servers, [fresh_prompt(wan(speed))] * 4))
        stock = judge_for(servers[0]).stock(wan)
        assert all(relative_error(result.tensors(), stock) < 1e-4 for result in results)
        assert all(server.status()["calls"]["inductor"] for server in servers)
        made = [
            (x["region"], x["kind"]) for server in servers for x in server.request("/slipstream/activity")["compiles"]
        ]
        kinds = [entry["kind"] for entry in servers[0].request("/slipstream/cache")["latest"]]
    assert len(made) == len(set(made))
    assert sum(kind == "inductor" for _, kind in made) == kinds.count("compiled code") > 0

    baked = shutil.copytree(tmp_path / "shared", tmp_path / "baked")
    for path in (*baked.iterdir(), baked):
        path.chmod(0o555)
    # root ignores permissions, unless it gives up that power.
    launcher = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.getuid() == 0 else []
    with on_cache(baked, launcher=launcher) as server:
        judge = judge_for(server, "inductor")
        assert judge.matches(wan, compiles=0).disk_hits > 0
        listing = sorted(baked.iterdir())
        assert judge_for(server).matches(lambda speed: sample(speed(load("flux-small")), family="flux")).compiles > 0
        assert sorted(baked.iterdir()) == listing and server.log.read_text().count("cannot write its cache") == 1


def test_warming_up_then_damage_then_other_versions(tmp_path, judge_for):
    def workflow(speed, width=64, batch=1):
        latent = node("EmptySD3LatentImage", width=width, height=32, batch_size=batch)
        return sampler(speed(load("flux-small")), *texts("flux"), latent, cfg=1.0)

    saved, cache = tmp_path / "my workflow.json", tmp_path / "cache"
    prompt = prompt_for(save_latent(workflow(Speed(engine="aten"))))
    saved.write_text(json.dumps(prompt, indent=1), "utf-8-sig", newline="\r\n")
    server = on_cache(cache)
    command = [sys.executable, server.pack, "warm", saved, "--sizes", "32x32", "48x32x2", "--cache", cache]
    warmed = subprocess.run([*command, "--comfyui", paths.host(), "--", *server.flags], capture_output=True, text=True)
    assert warmed.returncode == 0 and "at 48x32x2" in warmed.stdout, warmed.stderr
    with server:
        judge = judge_for(server)
        judge.matches(workflow, compiles=0)
        judge.matches(lambda speed: workflow(speed, 80, batch=3), compiles=0)

        for index, entry in enumerate(sorted(cache.glob("*.slip"))):
            content = entry.read_bytes()
            entry.write_bytes(content[:-9] if index % 2 else content[:60] + bytes([content[60] ^ 1]) + content[61:])
        server.restart()
        assert judge.matches(workflow).compiles > 0

        source = server.pack / "__init__.py"
        source.write_text(
            source.read_text() + "\nimport torch\ntorch.__version__ = type(torch.__version__)('2.99.0')\n"
        )
        server.restart()
        gain = judge.matches(workflow)
        assert gain.compiles > 0 and gain.disk_hits == 0


def test_clearing_leaves_other_files_and_no_route_reaches_the_cache(judge_for):
    with Server([models.FOLDER], environment={"SLIPSTREAM_CACHE_DIR": ""}) as server:
        judge_for(server).matches(wan)
        folder = server.folder / "user/__slipstream"
        name = next(folder.glob("*.slip")).name
        assert server.request("/slipstream/cache")["bytes"] < 100_000, "the model's weights are 6 MB"
        for path in (f"/userdata/..%2F__slipstream%2F{name}", f"/view?filename={name}&subfolder=../user/__slipstream"):
            with pytest.raises(OSError, match=r"HTTP Error 40\d"):
                server.request(path)
        (folder / "notes.txt").touch()
        assert server.request("/slipstream/cache", method="DELETE")["removed"] > 0
        assert [path.name for path in folder.iterdir() if "lock" not in path.suffix] == ["notes.txt"]
        judge_for(server).matches(wan)


def test_memory_levels_off_and_comes_back(judge_for):
    def alternate(speed, count):
        for index in range(count):
            server.run(fresh_prompt(sample(speed(load(seed=index % 2)), size=(192, 192), steps=1)))
        return server.process.memory_info().rss

    with Server([models.FOLDER]) as server:
        alternate(Speed(), 4)
        stock = soak.resting_memory(server)
        early, late = (alternate(Speed(engine="aten"), count) for count in (6, 14))
        assert server.gained().compiled_calls > 0
        assert late < 1.1 * early and soak.resting_memory(server) < 1.1 * stock


def test_a_short_soak(tmp_path):
    variables = {"SLIPSTREAM_CACHE_DIR": str(tmp_path), "CXX": "none"}
    with Server([models.FOLDER], environment=variables) as server:
        assert max(soak.edit(server, 16, seed=1)) <= soak.TOLERANCE
        assert len(list(soak.kill(server, tmp_path, 2, seed=1, engine="aten"))) == 2
