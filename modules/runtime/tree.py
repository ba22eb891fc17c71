"""Finds a model's regions by its structure, and puts them in place for the length of a call."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator

from torch import nn

from ..graph.blueprint import CALL_SLOT, OwnCall
from ..graph.watch import Watch
from .background import background
from .region import Region
from .run import Run, running

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_lock = threading.Lock()
_users: collections.Counter[int] = collections.Counter()


class Tree:
    """Every module with matrix weights is a region, unless it holds repeated blocks, which share a graph.

    Regions nest. The outermost one that can be captured runs compiled, and those inside it go unused.
    One that cannot runs its own Python, which calls the regions inside it.
    """

    def __init__(self, root: nn.Module, includes_root: bool) -> None:
        self.watch = Watch()
        self._regions: dict[int, Region] = {}
        self._seen = {id(root)}
        name = type(root).__name__
        _, has_repeats = self._visit_children(root, name)
        if includes_root and not has_repeats:
            self._regions[id(root)] = Region(root, name)

    @contextlib.contextmanager
    def serving(self, run: Run) -> Iterator[None]:
        with _lock:
            installed = [r for r in self._regions.values() if isinstance(vars(r.module).get(CALL_SLOT), OwnCall | None)]
            for region in installed:
                vars(region.module).setdefault(CALL_SLOT, region)
                _users[id(region.module)] += 1
        try:
            with running(run), background.model_running():
                yield
        finally:
            with _lock:  # Another thread may still be inside the same modules.
                for region in installed:
                    _users[id(region.module)] -= 1
                    if not _users[id(region.module)]:
                        del _users[id(region.module)]
                        vars(region.module).pop(CALL_SLOT, None)

    def _visit(self, module: nn.Module, name: str) -> tuple[bool, bool]:
        """Tells whether the module holds matrix weights, and whether it holds repeated blocks."""
        if id(module) in self._seen or hasattr(module, "_orig_mod"):  # torch.compile's own.
            return id(module) in self._regions, False
        self._seen.add(id(module))
        has_matrices, has_repeats = self._visit_children(module, name)
        has_matrices = has_matrices or _has_matrices(module)
        if has_matrices and not has_repeats and not _only_calls_blocks(module):
            self._regions[id(module)] = Region(module, name)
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
