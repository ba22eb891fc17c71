"""The pack installed by pip, used by scripts outside the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tools import paths

SCRIPTS = Path(__file__).with_name("scripts")


def install(source, target):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, source], check=True)
    return target


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    return install(source, tmp_path_factory.mktemp("site"))


def run(site, script, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(site)}
    result = subprocess.run(
        [sys.executable, script, *arguments], env=environment, cwd=site, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_the_readme_example_after_either_install(source, site, tmp_path):
    example = tmp_path / "example.py"
    example.write_text(re.search(r"```python\n(.*?)```", (paths.PACK / "README.md").read_text(), re.DOTALL).group(1))
    for place in (site, install(f"git+{source.as_uri()}", tmp_path / "site")):
        assert run(place, example).strip() == "True"


def test_a_script_without_a_main_guard_runs_once(site, engine):
    assert run(site, SCRIPTS / "unguarded.py", engine).split() == ["started", "finished"]


def test_diffusers_and_transformers_models(site, engine):
    order = "first" if engine == "oneflow" else "last"
    assert run(site, SCRIPTS / "libraries.py", engine, order).split() == ["finished"]


def test_beam_search_also_from_the_disk_cache(site, engine):
    first, second = (run(site, SCRIPTS / "beam_search.py", engine).split() for _ in range(2))
    assert first[1:] == second[1:] and second[0] == "0"


def test_the_command_line_and_the_version(site):
    assert "0 entries" in run(site, "-m", "comfyui_slipstream", "list", "--cache", "absent")
    version = run(site, "-c", "import comfyui_slipstream as pack; print(pack.__version__)").strip()
    assert (site / f"comfyui_slipstream-{version}.dist-info").exists()
