"""Turns onediff's nodes into ours, in API prompts and, by the same plan, in the editor.

ComfyUI's own node replacement is not enough: it fails on a prompt without `_meta`, and can neither drop a node
nor read a booster. Where onediff is installed, its nodes are left alone.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import nodes

Prompt = dict[str, Any]
_DEEP_CACHE_WIDGETS = "cache_interval cache_layer_id cache_block_id start_step end_step"
_SKIPS = {"step_cache": "medium"}
_TAKES_STEP_CACHE = ("SlipstreamModel", "SlipstreamCheckpointLoader")


@dataclass(frozen=True)
class _Node:
    """One that neither `becomes` another nor `passes` an input on is dropped."""

    links: str = ""
    widgets: str = ""  # In the editor's order, as far as they matter.
    becomes: str | None = None
    keeps: str = ""
    passes: str | None = None
    sets: dict[str, str] = field(default_factory=dict)


def _speedup(name: str, becomes: str) -> _Node:
    return _Node(f"{name} custom_booster", becomes=becomes, keeps=name)


_NODES = {
    "ModelSpeedup": _speedup("model", "SlipstreamModel"),
    "SVDSpeedup": _speedup("model", "SlipstreamModel"),
    "VaeSpeedup": _speedup("vae", "SlipstreamVAE"),
    "ControlnetSpeedup": _speedup("control_net", "SlipstreamControlNet"),
    "OneDiffCheckpointLoaderSimple": _Node("custom_booster", "ckpt_name", "SlipstreamCheckpointLoader", "ckpt_name"),
    "OneDiffControlNetLoader": _Node(
        "custom_booster", "control_net_name", "SlipstreamControlNetLoader", "control_net_name"
    ),
    "ModuleDeepCacheSpeedup": _Node(
        "model", f"static_mode {_DEEP_CACHE_WIDGETS}", "SlipstreamModel", "model", sets=_SKIPS
    ),
    "OneDiffDeepCacheCheckpointLoaderSimple": _Node(
        widgets=f"ckpt_name vae_speedup static_mode {_DEEP_CACHE_WIDGETS}",
        becomes="SlipstreamCheckpointLoader",
        keeps="ckpt_name",
        sets=_SKIPS,
    ),
    "OneDiffModelBooster": _Node("quantization_booster deepcache_booster torchcompile_booster"),
    "OneFlowDeepcacheBooster": _Node(widgets=_DEEP_CACHE_WIDGETS, sets=_SKIPS),
    "OneDiffOnlineQuantizationBooster": _Node(sets={"precision": "8bit"}),
    "OneDiffTorchCompileBooster": _Node(),
    "OneDiffNexfortBooster": _Node(),
    "BatchSizePatcher": _Node("model latent_image", passes="model"),
    "ModelGraphLoader": _Node("model", passes="model"),
    "VaeGraphLoader": _Node("vae", passes="vae"),
    "ResolutionSpeedupChecker": _Node("samples", passes="samples"),
    "ModelGraphSaver": _Node("samples model"),
    "VaeGraphSaver": _Node("images vae"),
}


def missing_nodes() -> dict[str, Any]:
    """The editor needs their inputs to open a file that holds them."""
    return {
        name: {"links": node.links.split(), "widgets": node.widgets.split()}
        for name, node in _NODES.items()
        if name not in nodes.NODE_CLASS_MAPPINGS
    }


def plan(prompt: Any) -> dict[str, dict[str, Any]]:
    """By node id: a new entry, `{"passes": input}`, or `{}` to drop it. What is malformed is the host's to refuse."""
    if not isinstance(prompt, dict):
        raise ValueError(f"it is a {type(prompt).__name__}, not an object")
    missing = missing_nodes()
    theirs = {
        node_id: entry
        for node_id, entry in prompt.items()
        if isinstance(entry, dict) and str(entry.get("class_type")) in missing and isinstance(entry.get("inputs"), dict)
    }
    return {node_id: _step(theirs, entry) for node_id, entry in theirs.items()}


def convert_request(request: Any) -> Any:
    prompt = request.get("prompt") if isinstance(request, dict) else None
    steps = plan(prompt) if isinstance(prompt, dict) else {}
    if not steps:
        return request
    assert prompt is not None
    passed = {key: prompt[key]["inputs"].get(step["passes"]) for key, step in steps.items() if "passes" in step}

    def rewired(value: Any) -> Any:
        for _ in passed:  # Bounded, in case of a cycle.
            value = passed.get(_source(value)) or value
        return value

    converted = {}
    for node_id, entry in prompt.items():
        if node_id not in steps or "class_type" in steps[node_id]:
            if isinstance(entry, dict) and isinstance(entry.get("inputs"), dict):
                entry = {**entry, **steps.get(node_id, {})}
                entry["inputs"] = {name: rewired(value) for name, value in entry["inputs"].items()}
            converted[node_id] = entry
    return {**request, "prompt": converted}


def _step(theirs: Prompt, entry: dict[str, Any]) -> dict[str, Any]:
    node = _NODES[entry["class_type"]]
    if node.becomes is None:
        return {"passes": node.passes} if node.passes else {}
    toggles = _toggles(theirs, entry, depth=2)
    if node.becomes not in _TAKES_STEP_CACHE:
        toggles = {name: value for name, value in toggles.items() if name == "precision"}
    kept = {name: value for name, value in entry["inputs"].items() if name == node.keeps}
    return {"class_type": node.becomes, "inputs": kept | toggles}


def _toggles(theirs: Prompt, entry: dict[str, Any], depth: int) -> dict[str, Any]:
    """A node's own, and those of the boosters that feed it."""
    toggles: dict[str, Any] = dict(_NODES[entry["class_type"]].sets)
    for name, value in entry["inputs"].items():
        if name == "cache_interval":
            toggles[name] = value
        elif depth and name.endswith("_booster") and _source(value) in theirs:
            toggles |= _toggles(theirs, theirs[_source(value)], depth - 1)
    return toggles


def _source(value: Any) -> str:
    return str(value[0]) if isinstance(value, list) and len(value) == 2 else ""
