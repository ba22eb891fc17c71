"""`run.py test`: the linters, then the tests. With arguments, pytest alone."""

from __future__ import annotations

import concurrent.futures
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from . import paths
from .server import copy_pack

# pytest's keywords. The last takes all the rest. It is the longest, so it runs first.
_GROUPS = ("inductor", "oneflow", "test_serving or test_faults", "test_turbo or test_samples", "browser", "test_")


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
    """Two groups at a time, because most tests wait for a compiler or a server that uses one core."""
    environment = {**os.environ, "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // 2))}

    def passes(selection: str) -> bool:
        command: list[Path | str] = [pytest, "-q", "--durations=5", "tests", "-m", "not long", "-k", selection]
        run = subprocess.run(command, cwd=paths.PACK, env=environment, stdout=subprocess.PIPE, text=True)
        print(f"Tests that match: {selection}\n{run.stdout}", flush=True)
        return run.returncode == 0

    # Each test goes to the first group that it matches.
    groups = [
        " and ".join([f"({words})", *(f"not ({earlier})" for earlier in _GROUPS[:index])])
        for index, words in enumerate(_GROUPS)
    ]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return all(list(pool.map(passes, [groups[-1], *groups[:-1]])))
