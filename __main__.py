"""Runs the command line, as `python PACK_FOLDER` or `python -m comfyui_slipstream`."""

from __future__ import annotations

import importlib
import sys
import types
from pathlib import Path

if __name__ == "__main__":
    # The pack's folder may have any name, so its modules get a package of their own here.
    package = sys.modules["slipstream_commands"] = types.ModuleType("slipstream_commands")
    package.__path__ = [str(Path(__file__).absolute().with_name("modules"))]
    sys.exit(importlib.import_module("slipstream_commands.commands").main(sys.argv[1:]))
