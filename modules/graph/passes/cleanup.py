"""Removes calls that do nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from .aliasing import written_by
from .nodes import arguments, bypass, is_random, value

aten = torch.ops.aten


def _is_idle_dropout(node: fx.Node) -> bool:
    given = arguments(node)
    return not given["train"] or given["p"] == 0


def _is_idle_cast(node: fx.Node) -> bool:
    given, source, result = arguments(node), value(node.all_input_nodes[0]), value(node)
    unchanged = (source.dtype, source.device) == (result.dtype, result.device)
    return unchanged and not given.get("copy") and given.get("memory_format") in (None, torch.preserve_format)


# Each operator, with the condition under which it returns its first argument.
_IDENTITIES: dict[Any, Callable[[fx.Node], bool]] = {
    aten.dropout: _is_idle_dropout,
    aten.dropout_: _is_idle_dropout,
    aten.feature_dropout: _is_idle_dropout,
    aten.to: _is_idle_cast,
    aten.type_as: _is_idle_cast,
    aten.alias: lambda node: True,
    aten.detach: lambda node: True,  # Nothing here records gradients.
    aten.detach_: lambda node: True,
}


def remove_identities(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        condition = _IDENTITIES.get(getattr(node.target, "overloadpacket", None))
        if condition is not None and condition(node):
            bypass(node)


def remove_copies_of_inputs(graph: fx.Graph) -> None:
    """They were made to be written to, and a pure graph writes to nothing."""
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        if node.all_input_nodes[0].op == "placeholder" and not node.kwargs:
            bypass(node)


def shorten_reshapes(graph: fx.Graph) -> None:
    """A reshape goes by the order of the elements alone, which these keep. Each call costs Python time on a GPU."""
    for node in graph.find_nodes(op="call_function", target=aten.reshape.default):
        while (source := node.all_input_nodes[0]).target in (aten.unsqueeze.default, aten.reshape.default):
            node.update_arg(0, source.args[0])


def remove_dead_code(graph: fx.Graph) -> None:
    """An unused random draw stays, because it moves the generator on."""
    for node in reversed(graph.nodes):
        if node.op != "call_function" or node.users or written_by(node) or is_random(node):
            continue
        changes_precision = "autocast" in getattr(node.target, "__name__", "")
        if not changes_precision:
            graph.erase_node(node)
