"""Which nodes share memory, and which write to it, by their operators' schemas."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from .nodes import arguments, schema_of

aten = torch.ops.aten
# These return their argument when there is nothing to do, which their schemas don't say.
_UNDECLARED_ALIASES = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.type_as, aten._unsafe_view)
_COPIED = "slipstream_copied"


def written_by(node: fx.Node) -> list[fx.Node]:
    schema = schema_of(node)
    if schema is None:
        return []
    given = arguments(node)
    names = [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    if given.get("training") or given.get("use_input_stats"):  # The norms' schemas hide this write.
        names += [name for name in ("running_mean", "running_var") if name in given]
    written: list[fx.Node] = []
    fx.map_arg([given[name] for name in names], written.append)
    return written


class Aliases:
    """Groups nodes that may share memory. With `certain_only`, leaves out calls that were seen to copy."""

    def __init__(self, graph: fx.Graph, certain_only: bool = False) -> None:
        self._roots: dict[fx.Node, fx.Node] = {}
        for node in graph.nodes:
            base = _base(node)
            if base is not None and not (certain_only and node.meta.get(_COPIED)):
                self._roots[node] = self.root(base)
        self.written = {self.root(target) for node in graph.nodes for target in written_by(node)}

    def root(self, node: fx.Node) -> fx.Node:
        return self._roots.get(node, node)


def _base(node: fx.Node) -> fx.Node | None:
    if node.target is operator.getitem:
        source = node.all_input_nodes[0]
        return source if _base(source) is not None else None
    schema = schema_of(node)
    if schema is None:
        return None
    if any(result.alias_info for result in schema.returns) or node.target.overloadpacket in _UNDECLARED_ALIASES:  # type: ignore[union-attr]
        return next(iter(written_by(node) or node.all_input_nodes), None)
    return None


def mark_copies(graph: fx.Graph) -> None:
    """Notes which calls, such as `reshape`, copied during tracing. Call it before any rewrite."""
    for node in graph.nodes:
        base = _base(node)
        tensors: list[Any] = [other.meta.get("val") for other in (node, base) if other is not None]
        if len(tensors) == 2 and all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            node.meta[_COPIED] = len({tensor.untyped_storage()._cdata for tensor in tensors}) == 2
