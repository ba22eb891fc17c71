"""Connects the runtime to ComfyUI: its cache folder, Cancel button, progress bar and node texts."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils
import folder_paths
import torch
from torch import nn

from ..engines import ENGINES
from ..graph.blueprint import Structure
from ..runtime.run import Host, Run
from ..runtime.settings import Settings
from ..runtime.tree import Tree
from . import attention, layers
from .server import show_on_node

_MAX_SHOWN_REASONS = 3
# A tree holds a model's blocks but not the model, so it ends when the model does.
_trees: weakref.WeakKeyDictionary[nn.Module, Tree] = weakref.WeakKeyDictionary()


class Comfy(Host):
    options_name = "transformer_options"
    blind_modules = attention.BLIND_MODULES

    def __init__(self, node_id: str | None) -> None:
        self._node_id = node_id

    def options(self, module: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
        return attention.options_for_capture(module, options)

    def attributes(self, module: nn.Module, attributes: dict[str, Any]) -> dict[str, Any]:
        return attention.attributes_for_capture(layers.attributes_for_capture(module, attributes))

    def lends_weights(self, module: nn.Module) -> bool:
        return layers.lends_weights(module)

    def weights(self, structure: Structure, inputs: Sequence[torch.Tensor]) -> Any:
        return layers.real_weights(structure, inputs)

    def cache_folder(self) -> Path:
        # Entries are executable, and HTTP cannot reach a system user's folder.
        return Path(folder_paths.get_system_user_directory("slipstream"))

    def poll(self) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()

    def show_waiting(self, done: int) -> None:
        # The total shows only as blocks are reached, so the bar slows down as it fills.
        comfy.utils.ProgressBar(done + 10).update_absolute(done + 1)
        show_on_node(self._node_id, f"Compiling, step {done + 1}. This happens once.")


class Session:
    """One sampling run, or one pass of a VAE."""

    def __init__(self, settings: Settings, node_id: str | None) -> None:
        self._node_id = node_id
        self._run = Run(settings, Comfy(node_id))
        self._checked_trees: set[int] = set()

    def serving(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        tree = _trees.get(model)
        if tree is None or (id(tree) not in self._checked_trees and not tree.watch.holds()):
            tree = _trees[model] = Tree(model, includes_root=False)
        self._checked_trees.add(id(tree))
        return tree.serving(self._run)

    def note(self, region: str, reason: str) -> None:
        self._run.report(region, reason, is_failure=False)

    def finish(self) -> None:
        calls = ", ".join(f"{count} on {engine}" for engine, count in self._run.calls.most_common())
        reasons = [f"As stock: {reason}." for reason in list(self._run.reasons)[:_MAX_SHOWN_REASONS]]
        show_on_node(self._node_id, "\n".join([f"Block calls: {calls or 'none'}.", *reasons]))


def release_on_unload(patcher: Any, weights_were_unloaded: bool) -> None:
    """An `ON_DETACH` callback. A LoRA swap detaches without unloading, and keeps what it can."""
    for model, tree in list(_trees.items()):
        if not tree.watch.holds():  # It would keep alive the modules that a pack has taken out again.
            del _trees[model]
    if weights_were_unloaded:
        for engine in ENGINES.values():
            engine.release()


def require(value: Any, expected: type, name: str, settings: Settings) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"Slipstream's input {name} must be a {expected.__name__}, not {type(value).__name__}.")
    settings.require_engine(comfy.model_management.get_torch_device().type)
