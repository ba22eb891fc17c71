"""What the editor shows: each node's state, and the latest runs. It is kept here, so that it outlasts a page."""

from __future__ import annotations

import collections
import threading
from dataclasses import dataclass
from typing import Any, Protocol

import server

EVENT = "slipstream.node"
_MAX_NODES = 500
_MAX_RUNS = 50


class State(Protocol):
    """Read from the server's thread while a run goes on."""

    def lines(self) -> list[str]: ...


@dataclass(frozen=True)
class Notice:
    text: list[str]

    def lines(self) -> list[str]:
        return self.text


_lock = threading.Lock()
# By workflow and node, then by part: a loader speeds up both a model and a VAE.
_states: dict[tuple[str | None, str], dict[str, State]] = {}
_runs: collections.deque[dict[str, Any]] = collections.deque(maxlen=_MAX_RUNS)


def show(node_id: str | None, part: str, state: State) -> None:
    instance = prompt_server()
    if node_id is None or instance is None:
        return
    key = _running_workflow(instance), node_id
    with _lock:
        parts = _states[key] = {**_states.pop(key, {}), part: state}
        if len(_states) > _MAX_NODES:
            del _states[next(iter(_states))]
    instance.send_sync(EVENT, _describe(key, parts))


def add_run(run: dict[str, Any]) -> None:
    with _lock:
        _runs.append(run)


def snapshot() -> dict[str, Any]:
    with _lock:
        states, runs = list(_states.items()), list(_runs)
    return {"nodes": [_describe(key, parts) for key, parts in states], "runs": runs}


def prompt_server() -> Any:
    """None where ComfyUI is used as a library."""
    return getattr(server.PromptServer, "instance", None)


def _describe(key: tuple[str | None, str], parts: dict[str, State]) -> dict[str, Any]:
    lines = [
        f"VAE: {line}" if part == "vae" and len(parts) > 1 else line
        for part, state in parts.items()
        for line in state.lines()
    ]
    return {"workflow": key[0], "node": key[1], "lines": lines}


def _running_workflow(instance: Any) -> str | None:
    """Node ids repeat from one workflow to the next. Only the editor's prompts name theirs."""
    match list(instance.prompt_queue.currently_running.values()):
        case [(_, _, _, {"extra_pnginfo": {"workflow": {"id": str(workflow)}}}, *_)]:
            return workflow
    return None
