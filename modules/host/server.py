"""The status route, and messages to the editor."""

from __future__ import annotations

from typing import Any

import comfy.model_management
import server
from aiohttp import web

from ..runtime import status
from ..runtime.background import background


def connect() -> None:
    instance = _instance()
    if instance is None:
        return
    background.host_is_busy = lambda: instance.prompt_queue.get_tasks_remaining() > 0

    @instance.routes.get("/slipstream/status")
    async def get_status(request: web.Request) -> web.Response:
        return web.json_response(status.snapshot(comfy.model_management.get_torch_device().type))


def show_on_node(node_id: str | None, text: str) -> None:
    if node_id is not None and (instance := _instance()) is not None:
        instance.send_progress_text(text, node_id)


def _instance() -> Any:
    """None where ComfyUI is used as a library."""
    return getattr(server.PromptServer, "instance", None)
