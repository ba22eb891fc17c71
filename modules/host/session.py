"""Connects the runtime to ComfyUI: its cache folder, Cancel button, progress bar and node texts."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from comfy.patcher_extension import WrappersMP
from torch import nn

from ..engines import ENGINES
from ..engines.kernels import derived, memory
from ..graph.blueprint import Structure
from ..runtime import status
from ..runtime.replay import holdings
from ..runtime.residence import Residence
from ..runtime.resident import resident
from ..runtime.run import Host, Run
from ..runtime.settings import Settings
from ..runtime.tree import Tree
from . import activity, attention, compare, folders, layers
from .residence import ComfyResidence
from .summary import Summary

# A tree holds a model's blocks but not the model, so it ends when the model does.
_trees: weakref.WeakKeyDictionary[nn.Module, Tree] = weakref.WeakKeyDictionary()


class Comfy(Host):
    options_name = "transformer_options"
    blind_modules = attention.BLIND_MODULES
    model_modules = ("comfy.",)
    bookkeeping_modules = (
        *(f"comfy.{name}" for name in ("model_management", "memory_management", "model_prefetch", "pinned_memory")),
        *("comfy_aimdo", "comfy_kitchen"),
    )
    unkeyed_options = frozenset({"uuids", "sample_sigmas", "callbacks"})  # They would give each run a key of its own.

    def __init__(self, show: Callable[[], None]) -> None:
        self._show = show

    def options(self, module: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
        return attention.options_for_capture(module, options)

    def attributes(self, module: nn.Module, attributes: dict[str, Any]) -> dict[str, Any]:
        return attention.attributes_for_capture(layers.attributes_for_capture(module, attributes))

    def lends_weights(self, module: nn.Module) -> bool:
        return layers.lends_weights(module)

    def weights(self, structure: Structure, inputs: Sequence[torch.Tensor]) -> Any:
        return layers.real_weights(structure, inputs)

    def options_for_replay(self, options: dict[str, Any]) -> dict[str, Any]:
        shown = {name: value for name, value in options.items() if name not in self.unkeyed_options}
        shown["wrappers"] = shown.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL)  # The others are outside.
        return attention.options_for_replay(shown)

    def residence(self, structures: Sequence[Structure]) -> Residence:
        return ComfyResidence(structures)

    def spare_bytes(self, device: torch.device) -> int:
        return int(comfy.model_management.get_free_memory(device) - comfy.model_management.minimum_inference_memory())

    def cache_folder(self) -> Path:
        return folders.cache_folder()

    def poll(self) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()

    def recording(self) -> str | None:
        # Versions after 0.30 replay some models' allocations, and can crash on any that are not their own.
        graphs = getattr(sys.modules.get("comfy.model_prefetch"), "MALLOC_GRAPHS", {})
        if getattr(graphs.get(threading.get_ident()), "_comfy_active", False):
            return "ComfyUI's own compiler is recording this model; --disable-comfy-compiler turns that off"
        return super().recording()

    def show_waiting(self, done: int) -> None:
        # The total shows only as blocks are reached, so the bar slows down as it fills.
        comfy.utils.ProgressBar(done + 10).update_absolute(done + 1)
        self._show()


class Session:
    """One sampling run, or one pass of a VAE."""

    def __init__(self, settings: Settings, node_id: str | None, part: str = "model") -> None:
        self._node_id = None if compare.stands_aside() else node_id
        self._part = part
        self._run = Run(settings, Comfy(self._show))
        self._checked_trees: set[int] = set()
        self._heap: torch.Tensor | None = None
        self.summary = Summary(settings, self._run.tally)
        self._show()

    def serving(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        if compare.stands_aside():
            return contextlib.nullcontext()
        if sys.platform == "linux" and comfy.model_management.cpu_mode():
            self._heap = memory.hold_heap()  # At each call, since derived weights fill what the last one held.
        tree = _trees.get(model)
        if tree is None or (id(tree) not in self._checked_trees and not tree.watch.holds()):
            tree = _trees[model] = Tree(model, includes_root=False)
        self._checked_trees.add(id(tree))
        return tree.serving(self._run)

    def note(self, text: str) -> None:
        self.summary.notes[text] = None
        status.record("splits", self._part, text)

    def close(self) -> None:
        self.summary.is_running, self._heap = False, None
        holdings.release(self._run)
        derived.release_gpus()
        self._show()
        if self.summary.step_seconds:
            steps = {"step_seconds": self.summary.step_seconds, "skipped_steps": self.summary.skipped_steps}
            activity.add_run({"node": self._node_id, **steps, "toggles": vars(self.summary.settings)})

    def _show(self) -> None:
        activity.show(self._node_id, self._part, self.summary)


def release_on_unload(patcher: Any, weights_were_unloaded: bool) -> None:
    """An `ON_DETACH` callback. A LoRA swap detaches without unloading, and keeps what it can."""
    for model, tree in list(_trees.items()):
        if not tree.watch.holds():  # It would keep alive the modules that a pack has taken out again.
            del _trees[model]
    if weights_were_unloaded:
        holdings.release_all()
        resident.release()
        for engine in ENGINES.values():
            engine.release()


def require(value: Any, expected: type, name: str, settings: Settings) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"Slipstream's input {name} must be a {expected.__name__}, not {type(value).__name__}.")
    settings.require_engine(comfy.model_management.get_torch_device().type)
