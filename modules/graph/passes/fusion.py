"""Puts the fused operators of `graph/ops.py` in place of the ATen calls that they equal."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from .nodes import arguments, only_user, replace, same_shape, same_size, suits_cpu_kernels, suits_half_kernels, value

aten = torch.ops.aten
ours = torch.ops.slipstream


def fuse(graph: fx.Graph, is_pure: bool, channels_last: bool) -> None:
    on_cpu, anywhere = [suits_cpu_kernels], [suits_cpu_kernels, suits_half_kernels]
    rules: list[tuple[Any, Any, Any]] = [
        (aten.linear.default, _linear, on_cpu),
        (aten.conv2d.default, _conv2d, anywhere) if channels_last else (aten.conv2d.default, _conv2d_as_stock, on_cpu),
    ]
    if is_pure:  # These move a computation later, past any write, or change a layout.
        rules += [
            (aten.scaled_dot_product_attention.default, _attention, anywhere),
            (ours.linear.default, _activation, on_cpu),
            (ours.linear.default, _feed_forward, on_cpu),
            (aten.add.Tensor, _residual, anywhere),
        ]
    if channels_last:
        rules.append((ours.conv2d.default, _enlargement, anywhere))
    for target, rule, kinds in rules:
        for node in [node for node in graph.nodes if node.target is target and node.users]:
            operands = [value(operand) for operand in (node, *node.all_input_nodes)]
            is_uniform = all(isinstance(x, torch.Tensor) and x.dtype == value(node).dtype for x in operands)
            if is_uniform and any(all(map(suits, operands)) for suits in kinds):
                rule(node)


def _linear(node: fx.Node) -> None:
    x, weight, bias = arguments(node).values()
    if value(weight).ndim == 2 and (bias is None or value(bias).shape == value(weight).shape[:1]):
        replace(node, ours.linear.default, x, weight, bias, "none", None)


def _conv2d(node: fx.Node) -> bool:
    x, weight, bias, stride, padding, dilation, groups = arguments(node).values()
    is_fixed = all(isinstance(number, int) for number in (*stride, *padding))
    if value(x).ndim != 4 or not is_fixed or groups != 1 or set(dilation) != {1}:
        return False
    replace(node, ours.conv2d.default, x, weight, bias, [*stride, *stride][:2], [*padding, *padding][:2], None)
    return True


def _conv2d_as_stock(node: fx.Node) -> None:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if statically_known_true(value(node).stride(-1) == 1) and _conv2d(node):
        with node.graph.inserting_before(node):
            convolution = node.graph.node_copy(node)
        replace(node, aten.contiguous.default, convolution)


def _enlargement(node: fx.Node) -> None:
    """Of a doubled image, each 3x3 window holds only four different pixels."""
    enlarged, weight, bias, *geometry = node.all_input_nodes[0], *node.args[1:]
    is_plain = geometry == [[1, 1], [1, 1], None] and value(weight).shape[2:] == (3, 3)  # type: ignore[arg-type]
    if is_plain and enlarged.target is aten.upsample_nearest2d.vec and only_user(enlarged) is node:
        x, size, factors = arguments(enlarged).values()
        if size is None and list(factors) == [2, 2]:
            with node.graph.inserting_before(node):
                sides = [node.graph.call_function(aten.sym_size.int, (x, axis)) for axis in (2, 3)]
                size = [node.graph.call_function(operator.mul, (side, 2)) for side in sides]
        if size is not None:
            replace(node, ours.enlarged_conv2d.default, x, weight, bias, *size)


def _attention(node: fx.Node) -> None:
    given = arguments(node)
    query, key, values = (value(given[name]) for name in ("query", "key", "value"))
    is_plain = given["attn_mask"] is None and not given["dropout_p"] and not given["is_causal"]
    if not is_plain or isinstance(given["scale"], fx.Node) or {query.ndim, key.ndim, values.ndim} != {4}:
        return
    if all(same_size(query.shape[axis], other.shape[axis]) for axis in (0, 1) for other in (key, values)):
        replace(node, ours.attention.default, given["query"], given["key"], given["value"], given["scale"])


def activation_name(node: fx.Node | None) -> str | None:
    if node is None:
        return None
    if node.target is aten.gelu.default:
        return "gelu" if arguments(node)["approximate"] == "none" else "gelu_tanh"
    names: dict[Any, str] = {aten.silu.default: "silu"}
    return names.get(node.target)


def _activation(node: fx.Node) -> None:
    """activation(linear(x)) is one oneDNN call."""
    user = only_user(node)
    activation = activation_name(user)
    if user is not None and activation is not None:
        replace(user, node.target, *node.args[:3], activation, None)
        node.graph.erase_node(node)


def _feed_forward(node: fx.Node) -> None:
    """Rows are independent, so both layers can run on a few at a time, and the wide middle stays in cache."""
    middle: Any = node.args[0]
    if node.args[3] != "none" or only_user(middle) is not node:
        return
    if middle.target is ours.linear.default and middle.args[3] != "none":
        replace(node, ours.feed_forward.default, *middle.args[:4], False, *node.args[1:3], None)
    elif (gate := _gate(middle)) is not None:
        first, activation = gate
        replace(node, ours.feed_forward.default, *first.args[:3], activation, True, *node.args[1:3], None)


def _gate(product: fx.Node) -> tuple[fx.Node, str] | None:
    """Matches `a * activation(b)` where `a, b = linear(x).chunk(2, -1)`."""
    if product.target is not aten.mul.Tensor or len(product.all_input_nodes) != 2:
        return None
    plain, activated = product.all_input_nodes
    activation = activation_name(activated)
    if activation is None or plain.target is not operator.getitem:
        return None
    halves, gate = plain.all_input_nodes[0], activated.all_input_nodes[0]
    if halves.target is not aten.chunk.default or plain.args[1] != 0 or gate.args != (halves, 1):
        return None
    first, chunks, axis = arguments(halves).values()
    is_even_split = chunks == 2 and axis in (-1, value(first).ndim - 1) and same_shape(value(plain), value(gate))
    if is_even_split and first.target is ours.linear.default and first.args[3] == "none":
        return first, activation
    return None


def _residual(node: fx.Node) -> None:
    """`layer(x) + residual` is added while the layer's result is still in cache."""
    if len(node.all_input_nodes) != 2 or arguments(node)["alpha"] != 1:
        return
    for layer, residual in (node.all_input_nodes, reversed(node.all_input_nodes)):
        is_layer = layer.target in (ours.linear.default, ours.feed_forward.default, ours.conv2d.default)
        if not is_layer or layer.args[-1] is not None or only_user(layer) is not node:
            continue
        if layer.target is ours.linear.default and layer.args[3] != "none":
            continue
        if same_shape(value(layer), value(residual)):
            replace(node, layer.target, *layer.args[:-1], residual)
            return
