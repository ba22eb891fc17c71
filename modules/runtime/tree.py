"""Finds a model's regions by its structure, and puts them in place for the length of a call."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from torch import nn

from ..graph.blueprint import CALL_SLOT
from ..graph.watch import Watch
from .background import background
from .region import Region
from .replay.whole import Whole
from .run import Run, running

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Tree:
    """Every module with matrix weights is a region, unless it holds repeated blocks, which share a graph.

    Regions nest. The outermost one that can be captured runs compiled, and those inside it go unused.
    One that cannot runs its own Python, which calls the regions inside it.
    Around them all, a host's model is a `Whole`.
    """

    def __init__(self, root: nn.Module, includes_root: bool) -> None:
        self.watch = Watch()
        self._regions: dict[int, Region | Whole] = {}
        self._lock = threading.Lock()
        self._users = 0
        self._seen = {id(root)}
        name = type(root).__name__
        self._with_repeats: set[int] = set()
        _, has_repeats = self._visit_children(root, name)
        if includes_root and not has_repeats:
            self._regions[id(root)] = Region(root, name)
        if has_repeats and not includes_root:  # A VAE itself is never called, but its encoder and decoder are.
            parts = [
                (child, f"{name}.{key}") for key, child in root.named_children() if id(child) in self._with_repeats
            ]
            self._regions |= {id(module): Whole(module, label) for module, label in [(root, name), *parts]}

    @contextlib.contextmanager
    def serving(self, run: Run) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._users == 1:
                for region in self._regions.values():
                    if (namespace := region.module.__dict__).get(CALL_SLOT) is None:
                        namespace[CALL_SLOT] = region
        try:
            with running(run), background.model_running():
                yield
        finally:
            with self._lock:  # Another thread may still be inside the same modules.
                self._users -= 1
                if not self._users:
                    for region in self._regions.values():
                        if (namespace := region.module.__dict__).get(CALL_SLOT) is region:
                            del namespace[CALL_SLOT]

    def _visit(self, module: nn.Module, name: str) -> tuple[bool, bool]:
        """Tells whether the module holds matrix weights, and whether it holds repeated blocks."""
        if id(module) in self._seen or hasattr(module, "_orig_mod"):  # torch.compile's own.
            return id(module) in self._regions, False
        self._seen.add(id(module))
        has_matrices, has_repeats = self._visit_children(module, name)
        has_matrices = has_matrices or _has_matrices(module)
        if has_matrices and not has_repeats and not _only_calls_blocks(module):
            self._regions[id(module)] = Region(module, name)
        if has_repeats and not _only_calls_blocks(module):
            self._with_repeats.add(id(module))
        return has_matrices, has_repeats

    def _visit_children(self, module: nn.Module, name: str) -> tuple[bool, bool]:
        self.watch.mapping(module._modules)
        found = [(child, *self._visit(child, f"{name}.{key}")) for key, child in module.named_children()]
        blocks = [type(child) for child, has_matrices, _ in found if has_matrices and child._modules]
        is_stack = isinstance(module, _CONTAINERS) and len(set(blocks)) < len(blocks)
        return any(has_matrices for _, has_matrices, _ in found), is_stack or any(repeats for _, _, repeats in found)


def _has_matrices(module: nn.Module) -> bool:
    return not isinstance(module, nn.Embedding) and any(
        p is not None and p.ndim > 1 for p in module._parameters.values()
    )


def _only_calls_blocks(module: nn.Module) -> bool:
    is_sequence_of_blocks = isinstance(module, nn.Sequential) and any(child._modules for child in module.children())
    return is_sequence_of_blocks or type(module).forward is nn.Module.forward
