"""Slipstream: ComfyUI's entry point, and `compile_module` for use without ComfyUI."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from .modules.runtime.module import compile_module

__version__ = "0.2.0"
# ComfyUI cannot serve files under a folder name with spaces or accents. `comfy_entrypoint` then gives it another.
WEB_DIRECTORY = "web" if re.fullmatch(r"[\w.()+@-]+", Path(__file__).parent.name, re.ASCII) else None
__all__ = ["WEB_DIRECTORY", "comfy_entrypoint", "compile_module"]


def comfy_entrypoint() -> Any:
    from .modules.host import routes
    from .nodes import SlipstreamExtension

    if WEB_DIRECTORY is None:
        routes.serve_scripts(Path(__file__).absolute().with_name("web"))
    return SlipstreamExtension()
