"""`run.py test`: the linters, then the tests. With arguments, pytest alone."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from . import paths
from .server import copy_pack


def main() -> int:
    scripts = Path(sys.executable).parent
    if sys.argv[1:]:
        return subprocess.call([scripts / "pytest", "-c", paths.PACK / "tests/pytest.ini", *sys.argv[1:]])
    with tempfile.TemporaryDirectory() as folder:
        # mypy and import-linter need a folder whose name can be imported.
        copy_pack(Path(folder, "comfyui_slipstream"), extra=["tools"])
        configuration = paths.PACK / "pyproject.toml"
        steps: list[tuple[Path | str, list[Path | str]]] = [
            (paths.PACK, [scripts / "ruff", "check", "."]),
            (paths.PACK, [scripts / "ruff", "format", "--check", "."]),
            (folder, [scripts / "mypy", "--config-file", configuration, "-p", "comfyui_slipstream"]),
            (folder, [scripts / "lint-imports", "--no-cache", "--config", configuration]),
        ]
        environment = {**os.environ, "MYPY_CACHE_DIR": str(paths.WORK / "mypy")}
        failures = [step[0] for place, step in steps if subprocess.call(step, cwd=place, env=environment)]
    failures += [] if _run_tests(scripts / "pytest") else ["pytest"]
    for tool in failures:
        print(f"{Path(tool).name} failed.")
    return bool(failures)


def _run_tests(pytest: Path) -> bool:
    """In two halves at once, because Inductor's tests mostly wait for a compiler that uses one core."""
    command: list[Path | str] = [pytest, "--durations=5", "tests", "-k"]
    environment = {**os.environ, "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // 2))}
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen([*command, "inductor"], cwd=paths.PACK, env=environment, stdout=log) as inductor:
            others = subprocess.call([*command, "not inductor"], cwd=paths.PACK, env=environment)
        log.seek(0)
        print(log.read())
    return not (others or inductor.returncode)
