"""`run.py matrix`: the tests on the oldest and newest ComfyUI, with the pinned torch and with the newest."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

from . import environment, paths

_CASES = [f"{host}/{stack}" for stack in ("pinned", "newest") for host in environment.HOSTS]


def main() -> int:
    parser = argparse.ArgumentParser(prog="run.py matrix", description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--only", action="append", choices=_CASES, help="pinned has OneFlow; newest has Python 3.12+")
    options, arguments = parser.parse_known_args()
    results = {}
    for case in options.only or _CASES:
        version, stack = case.split("/")
        host = paths.WORK / f"ComfyUI-{version}"
        if not host.exists():
            environment.fetch_host(Path(sys.executable), version, host)
        python = environment.prepare(with_test_tools=True) if stack == "pinned" else _newest()
        command = [python, "-m", "pytest", "-c", paths.PACK / "tests/pytest.ini", *(arguments or ["unit", "host"])]
        # From tests/, since `-m` puts the current folder on the path, and the pack's root must stay off it.
        variables = {**os.environ, "COMFYUI_PATH": str(host)}
        results[case] = subprocess.call(command, cwd=paths.PACK / "tests", env=variables)  # type: ignore[arg-type]
    for case, code in results.items():
        print(f"{case}: {'failed' if code else 'passed'}")
    return any(results.values())


def _newest() -> Path:
    """The newer host's packages serve the older one too."""
    base = next(filter(None, map(environment.find_python, (13, 12))), None)
    if base is None:
        raise SystemExit("No Python 3.12 or 3.13 was found on PATH, under pyenv or under uv.")
    python = environment.create(paths.WORK / "venv-newest", base)
    environment.install(python, [*environment.host_packages(paths.host()), *environment.test_packages()])
    return python
