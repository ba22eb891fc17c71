"""Slipstream: ComfyUI's entry point, and `compile_module` for use without ComfyUI."""

from __future__ import annotations

from typing import Any

from .modules.runtime.module import compile_module

__version__ = "0.2.0"
WEB_DIRECTORY = "web"
__all__ = ["WEB_DIRECTORY", "comfy_entrypoint", "compile_module"]


def comfy_entrypoint() -> Any:
    from .nodes import SlipstreamExtension

    return SlipstreamExtension()
