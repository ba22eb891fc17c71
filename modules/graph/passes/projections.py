"""Joins the projections that make attention's queries, keys and values into one matrix product."""

from __future__ import annotations

import operator

import torch
from torch import fx

from ..program import IS_WEIGHT
from .nodes import arguments, only_user, replace, suits_half_kernels, value

aten = torch.ops.aten
_VIEWS = (aten.unsqueeze.default, aten.reshape.default, aten.transpose.int)
_ATTENTION = (aten.scaled_dot_product_attention.default, torch.ops.slipstream.attention.default)


def join_projections(graph: fx.Graph) -> None:
    """[x A, x B] is x [A, B]. One wide product fills a GPU where three narrow ones leave it half idle."""
    groups: dict[tuple[fx.Node, bool], list[fx.Node]] = {}
    for node in graph.nodes:
        if node.target is aten.linear.default and suits_half_kernels(value(node)) and _only_feeds_attention(node):
            x, weight, bias = arguments(node).values()
            if all(IS_WEIGHT in part.meta for part in (weight, bias) if part is not None) and value(weight).ndim == 2:
                groups.setdefault((x, bias is None), []).append(node)
    for (x, lacks_bias), layers in groups.items():
        if len(layers) > 1:
            _, weights, biases = zip(*(arguments(layer).values() for layer in layers), strict=True)
            with graph.inserting_before(layers[0]):
                weight = graph.call_function(aten.cat.default, (list(weights),))
                bias = None if lacks_bias else graph.call_function(aten.cat.default, (list(biases),))
                joined = graph.call_function(aten.linear.default, (x, weight, bias))
                widths = [int(value(each).shape[0]) for each in weights]
                parts = graph.call_function(aten.split_with_sizes.default, (joined, widths, -1))
            for index, layer in enumerate(layers):
                replace(layer, operator.getitem, parts, index)


def _only_feeds_attention(node: fx.Node) -> bool:
    """Attention reads a slice as it lies. Anything else would copy it first."""
    user = only_user(node)
    return user is not None and (user.target in _ATTENTION or (user.target in _VIEWS and _only_feeds_attention(user)))
