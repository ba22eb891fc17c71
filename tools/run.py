"""Runs Slipstream's demo, tests or benchmarks, in an environment that it sets up itself.

  python tools/run.py demo [--checkpoint FILE]
  python tools/run.py test [pytest's arguments]
  python tools/run.py bench [part ...]
  python tools/run.py coverage | kernels | matrix | samples | soak | train

Add --help after a command for its options.
"""

from __future__ import annotations

import importlib
import os
import subprocess
import sys
import types
from pathlib import Path

_COMMANDS = {
    "demo": "demo",
    "test": "checks",
    "bench": "bench",
    "coverage": "coverage",
    "kernels": "kernels",
    "train": "train",
    "matrix": "matrix",
    "samples": "samples",
    "soak": "soak",
}
_INSIDE = "SLIPSTREAM_TOOLS_READY"


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1] not in _COMMANDS:
        print(__doc__)
        return 0 if sys.argv[1:] in (["-h"], ["--help"]) else 2
    # Neither this folder nor the pack's may be on the path: `server` and `nodes` must mean ComfyUI's.
    folder = Path(__file__).resolve().parent
    sys.path[:] = [path for path in sys.path if Path(path).resolve() != folder]
    package = sys.modules["tools"] = types.ModuleType("tools")
    package.__path__ = [str(folder)]
    if not os.environ.get(_INSIDE):
        python = importlib.import_module("tools.environment").prepare(
            with_test_tools=sys.argv[1] in ("test", "samples", "bench")
        )
        return subprocess.call([python, __file__, *sys.argv[1:]], env={**os.environ, _INSIDE: "1"})
    command = sys.argv.pop(1)
    return importlib.import_module(f"tools.{_COMMANDS[command]}").main() or 0


if __name__ == "__main__":
    sys.exit(main())
