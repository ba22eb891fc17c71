"""Slipstream's HTTP routes. None of them takes a path."""

from __future__ import annotations

import asyncio
import importlib.metadata
import platform
from pathlib import Path
from typing import Any

import comfy.model_management
import nodes
import torch
from aiohttp import web

from ..runtime import status
from ..runtime.background import background
from ..runtime.library import library_in
from ..store import Store
from . import activity, gate, onediff
from .folders import cache_folder

_MAX_LISTED_ENTRIES = 200


def connect() -> None:
    gate.mismatch()
    instance = activity.prompt_server()
    if instance is None:
        return
    background.host_is_busy = lambda: instance.prompt_queue.get_tasks_remaining() > 0
    instance.add_on_prompt_handler(onediff.convert_request)
    routes = instance.routes
    for path, read in (("status", _status), ("activity", _activity), ("cache", _cache), ("diagnostics", _diagnostics)):
        routes.get(f"/slipstream/{path}")(_handler(read))
    routes.delete("/slipstream/cache")(_handler(lambda: {"removed": len(_store().clear())}))
    routes.get("/slipstream/onediff")(_handler(onediff.missing_nodes))
    routes.post("/slipstream/onediff")(_plan_conversion)


def serve_scripts(folder: Path) -> None:
    nodes.EXTENSION_WEB_DIRS["comfyui-slipstream"] = str(folder)


def _handler(read: Any) -> Any:
    async def handle(request: web.Request) -> web.Response:
        try:
            return web.json_response(await asyncio.to_thread(read))
        except (OSError, ValueError) as error:  # A read-only cache, or a bad environment variable.
            return web.json_response({"error": str(error)}, status=409)

    return handle


async def _plan_conversion(request: web.Request) -> web.Response:
    try:
        return web.json_response(onediff.plan(await request.json()))
    except ValueError as error:
        return web.json_response({"error": f"The body must be a prompt in JSON: {error}"}, status=400)


def _status() -> dict[str, Any]:
    return status.snapshot(comfy.model_management.get_torch_device().type)


def _activity() -> dict[str, Any]:
    return {**activity.snapshot(), "compiles": status.recent_compiles(), "status": _status()}


def _store() -> Store:
    return library_in(cache_folder()).store


def _cache() -> dict[str, Any]:
    store = _store()
    entries = store.entries()[::-1]
    latest = [{**vars(entry), "kind": store.kind(entry.key)} for entry in entries[:_MAX_LISTED_ENTRIES]]
    size = sum(entry.size for entry in entries)
    return {"count": len(entries), "bytes": size, "max_bytes": store.max_bytes, "latest": latest}


def _diagnostics() -> dict[str, Any]:
    """For bug reports: no prompts, model names or workflows."""
    import comfyui_version

    packages = {name: _version_of(name) for name in ("oneflow", "triton")}
    return {
        "slipstream": importlib.import_module("...", __package__).__version__,
        "comfyui": comfyui_version.__version__,
        **{"python": platform.python_version(), "torch": torch.__version__, **packages},
        "system": platform.platform(),
        "device": comfy.model_management.get_torch_device_name(comfy.model_management.get_torch_device()),
        "status": _status(),
        "compiles": status.recent_compiles()[-20:],
        "runs": activity.snapshot()["runs"][-5:],
    }


def _version_of(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)
