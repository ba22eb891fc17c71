"""Imports the pack and ComfyUI into this process."""

from __future__ import annotations

import importlib.util
import sys

from . import paths


def import_pack() -> None:
    """As `comfyui_slipstream`, whatever its folder is called."""
    if "comfyui_slipstream" not in sys.modules:
        spec = importlib.util.spec_from_file_location("comfyui_slipstream", paths.PACK / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def import_host() -> None:
    """On the CPU, with ComfyUI's default flags."""
    if "comfy.model_management" in sys.modules:
        return
    sys.path.insert(0, str(paths.host()))
    importlib.import_module("comfy.cli_args").args.cpu = True
    # First, because ComfyUI's `nodes` later puts a folder with another `utils` on the path.
    importlib.import_module("utils.install_util")
    importlib.import_module("comfy.model_management")
