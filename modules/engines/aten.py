"""Runs a program on torch's own kernels. It needs no compiler and is ready at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ..graph.passes.aliasing import Aliases
from ..graph.passes.nodes import arguments, replace
from ..graph.program import Program
from .bindings import direct
from .interface import Engine, Files, Runner
from .kernels import KERNELS, derived, memory, upsample
from .kernels.norm import group_norm

aten = torch.ops.aten
# Operators that can overwrite their first argument, which saves a pass over fresh memory.
_IN_PLACE: dict[Any, Any] = {aten.silu.default: aten.silu_.default, aten.gelu.default: aten.gelu_.default}


class Aten(Engine):
    name = "aten"

    def load(self, program: Program, files: Files, on_plan: Callable[[], None]) -> Runner:
        return runner_for(program.to_graph(), program.device)

    def release(self) -> None:
        derived.release()
        memory.release()


def runner_for(graph: fx.Graph, device: torch.device) -> Runner:
    _reuse_memory(graph)
    if device.type == "cpu":
        for node in graph.find_nodes(op="call_function", target=aten.group_norm.default):
            replace(node, group_norm, *list(arguments(node).values())[:5])
        for node in graph.find_nodes(op="call_function", target=aten.upsample_nearest2d.vec):
            replace(node, upsample.nearest, *arguments(node).values())
    for node in graph.nodes:  # Called directly, so that a recording sees what they are made of.
        if getattr(node.target, "namespace", None) == "slipstream":
            node.target = KERNELS[node.target.overloadpacket.__name__]
        node.target = direct(node.target)
    forward = fx.GraphModule(torch.nn.Module(), graph).forward
    return lambda tensors: forward(*tensors)


def _reuse_memory(graph: fx.Graph) -> None:
    aliases = Aliases(graph)
    for node in graph.nodes:
        if node.target in _IN_PLACE:
            source = node.args[0]
            if source.op != "placeholder" and aliases.root(source) is source and len(source.users) == 1:
                node.target = _IN_PLACE[node.target]
