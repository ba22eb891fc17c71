"""Keeps images channels-last through a pure graph, the layout in which convolutions are fastest."""

from __future__ import annotations

import torch
from torch import fx

from ..program import CHANNELS_LAST, IS_WEIGHT
from .aliasing import Aliases
from .nodes import bypass, is_random, suits_cpu_kernels, suits_half_kernels, value

aten = torch.ops.aten


def prefer_channels_last(graph: fx.Graph) -> bool:
    """Tells whether convolutions may now return that layout."""
    for node in graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # The same values, from any layout.
        elif node.target is aten.view_as.default:
            node.target = aten.reshape_as.default
    convolutions = [node for node in graph.find_nodes(op="call_function", target=aten.conv2d.default) if _gains(node)]
    if not convolutions or any(map(_depends_on_layout, graph.nodes)):
        return False
    for node in graph.find_nodes(op="placeholder"):
        if IS_WEIGHT not in node.meta and value(node).ndim == 4:
            node.meta[CHANNELS_LAST] = True
    aliases = Aliases(graph)
    returned = {aliases.root(node) for node in graph.output_node().all_input_nodes}
    for node in graph.find_nodes(op="call_function", target=aten.contiguous.default):
        # A returned copy must stay a copy, and attention is slow on other strides.
        feeds_attention = any(user.target is aten.scaled_dot_product_attention.default for user in node.users)
        if aliases.root(node) not in returned and not feeds_attention:
            bypass(node)
    return True


def keep_outputs_fresh(graph: fx.Graph) -> None:
    """A `reshape` that copied in stock's layout may be a view of the caller's tensor in ours."""
    aliases = Aliases(graph)
    output = graph.output_node()
    for node in output.all_input_nodes:
        if aliases.root(node).op == "placeholder":
            with graph.inserting_before(output):
                output.replace_input_with(node, graph.call_function(aten.clone.default, (node,)))


def _gains(convolution: fx.Node) -> bool:
    image = value(convolution)
    return image.ndim == 4 and (suits_half_kernels(image) or suits_cpu_kernels(image))


def _depends_on_layout(node: fx.Node) -> bool:
    """Random fills follow memory order, and other libraries' operators may need what they were given."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    return (
        is_random(node)
        or node.target.namespace != "aten"
        or node.target in (aten.view.dtype, aten.view_as_complex.default)
    )
