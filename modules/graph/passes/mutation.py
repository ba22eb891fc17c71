"""Turns in-place code into pure code, which every engine can run and any layout suits."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from ..errors import Uncapturable
from ..program import IS_WEIGHT
from .aliasing import Aliases, written_by
from .nodes import is_random, schema_of, value

aten = torch.ops.aten
_LAYOUT_READERS = (aten.as_strided, aten.as_strided_, aten.sym_stride, aten.sym_storage_offset)


def return_mutated_inputs(graph: fx.Graph) -> list[list[int]]:
    """Let the graph write to copies of its inputs, and return those. Gives [input, output] pairs."""
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) in _LAYOUT_READERS:
            raise Uncapturable("it reads a tensor's memory layout")
    aliases = Aliases(graph, certain_only=True)
    output = graph.output_node()
    first_step = next(node for node in graph.nodes if node.op != "placeholder")
    pairs = []
    for index, node in enumerate(graph.find_nodes(op="placeholder")):
        if node not in aliases.written:
            continue
        if IS_WEIGHT in node.meta:
            raise Uncapturable("it changes its own weights or buffers")
        writers = [step for step in graph.nodes if any(aliases.root(target) is node for target in written_by(step))]
        if any(torch.Tag.inplace_view in step.target.tags for step in writers):
            raise Uncapturable("it changes the shape of an argument")
        with graph.inserting_before(first_step):
            copy = graph.call_function(aten.clone.default, (node,))
        copy.meta["val"] = value(node)
        node.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)
        latest = copy
        for step in writers:  # `x += a` gives x back, so the chain's end is the whole tensor.
            latest = step if step.args[0] is latest and schema_of(step).returns else latest
        results: Any = output.args[0]
        pairs.append([index, len(results)])
        output.args = ([*results, latest],)
    return pairs


def make_pure(graph: fx.Graph) -> bool:
    """`x.op_(...)` is `op(x, ...)` if nothing looks at x or its views afterwards. Tells whether no write is left."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    aliases = Aliases(graph)
    groups: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        groups.setdefault(aliases.root(node), []).append(node)

    def is_unobserved(node: fx.Node) -> bool:
        earlier = [other for other in groups[aliases.root(node)] if order[other] < order[node]]
        readers = (user for other in earlier for user in other.users if user.target is not aten.sym_size.int)
        return all(order[user] <= order[node] for user in readers)

    writers = [node for node in graph.nodes if written_by(node)]
    pure_forms = [_pure_form(node) if is_unobserved(node) else None for node in writers]
    if None in pure_forms:
        return False
    for node, pure_form in zip(writers, pure_forms, strict=True):
        node.target = pure_form
    return True


def _pure_form(node: fx.Node) -> Any:
    schema = schema_of(node)
    namespace, _, name = schema.name.partition("::")
    if not name.endswith("_") or written_by(node) != [node.args[0]] or is_random(node):
        return None
    packet = getattr(getattr(torch.ops, namespace), name[:-1], None)
    pure_form = getattr(packet, schema.overload_name or "default", None)
    if pure_form is None or [a.name for a in pure_form._schema.arguments] != [a.name for a in schema.arguments]:
        return None
    # In place, the result keeps x's dtype; out of place it may be promoted.
    result = pure_form(*fx.map_arg(node.args, value), **fx.map_arg(node.kwargs, value))
    return pure_form if isinstance(result, torch.Tensor) and result.dtype == value(node).dtype else None
