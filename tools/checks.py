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
            (paths.PACK, [scripts / "pytest", "--durations=10", "tests"]),
        ]
        environment = {**os.environ, "MYPY_CACHE_DIR": str(paths.WORK / "mypy")}
        failures = [step[0] for place, step in steps if subprocess.call(step, cwd=place, env=environment)]
    for tool in failures:
        print(f"{Path(tool).name} failed.")
    return bool(failures)
