"""Finds the chains of calls that one kernel can do, and puts the operators of `plain.py` in their place.

A program has no sizes, so each rule holds for any. The kernels look at the tensors when they come.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from ...graph.passes.aliasing import written_by
from ...graph.passes.fusion import activation_name
from ...graph.passes.nodes import arguments, is_random, only_user, replace
from . import plain

aten = torch.ops.aten
_CONV = torch.ops.slipstream.conv2d.default
_NORMS = (aten.layer_norm.default, aten.rms_norm.default)


def rewrite(graph: fx.Graph) -> bool:
    """Tells whether it found anything."""
    if any(written_by(node) or is_random(node) for node in graph.nodes):  # The rules move calls and change layouts.
        return False
    for rule in (_group_norm, _convolution, _rotation, _layer_norm, _gated_sum, _gated_unit, _append_activated):
        for node in list(graph.nodes):
            if node.users:
                rule(node)
        for node in reversed(graph.nodes):
            if node.op == "call_function" and not node.users:
                graph.erase_node(node)
    return any(getattr(node.target, "__module__", None) == plain.__name__ for node in graph.nodes)


def _group_norm(node: fx.Node) -> None:
    """activation(group_norm(conv(x) + bias + added))"""
    if node.target is not aten.group_norm.default:
        return
    x, groups, weight, bias, eps, _ = arguments(node).values()
    offset = added = None
    terms = _terms(x) if _is_only_for(x, node, aten.add.Tensor) else None
    if _is_only_for(x, node, _CONV) and _has_window(x):
        offset, added = _take_epilogue(x)
    elif terms and _is_only_for(terms[0], x, _CONV) and _has_window(terms[0]) and terms[0].args[5] is None:
        x, added = terms
        offset, _ = _take_epilogue(x)
    activation = activation_name(user := only_user(node))
    last = user if user is not None and activation else node
    replace(last, plain.group_norm, x, offset, added, groups, weight, bias, eps, activation or "none")


def _convolution(node: fx.Node) -> None:
    """cuDNN adds no bias, so torch makes a pass for it, and another for the residual."""
    if node.target is _CONV and _has_window(node) and node.args[2] is not None:
        with node.graph.inserting_before(node):
            bare = node.graph.node_copy(node)
        replace(node, plain.finish_conv, bare, *_take_epilogue(bare))


def _has_window(convolution: fx.Node) -> bool:
    """A 1x1 convolution has no padding. It is a matrix product, which adds its bias for nothing."""
    return convolution.args[4] != [0, 0]


def _take_epilogue(convolution: fx.Node) -> tuple[Any, Any]:
    x, weight, bias, stride, padding, residual = convolution.args
    convolution.args = x, weight, None, stride, padding, None
    return bias, residual


def _rotation(node: fx.Node) -> None:
    """rotate(rms_norm(x)), also with a reshape between, or with several norms joined."""
    name = str(node.target)
    if name == "comfy_kitchen.apply_rope1.default":
        x, matrices = arguments(node).values()
        if found := _normalised_parts(x, node):
            replace(node, plain.norm_and_rotate, *found, matrices)
    elif name == "comfy_kitchen.apply_rope.default":
        *both, matrices = arguments(node).values()
        if all(each := [_normalised_parts(x, node) for x in both]):
            for user in list(node.users):
                replace(user, plain.norm_and_rotate, *each[user.args[1]], matrices)  # type: ignore[index]


def _normalised_parts(x: Any, user: fx.Node) -> Any:
    shape, axis = None, 0
    if _is_only_for(x, user, aten.reshape.default):
        user, (x, shape) = x, x.args
    norms = [x]
    if _is_only_for(x, user, aten.cat.default):
        user, (norms, axis) = x, arguments(x).values()
    if not all(_is_only_for(norm, user, aten.rms_norm.default) and len(norm.args[1]) == 1 for norm in norms):
        return None
    parts, _, weights, eps = zip(*(arguments(norm).values() for norm in norms), strict=True)
    return (list(parts), list(weights), eps[0], axis, shape) if len(set(eps)) == 1 else None


def _layer_norm(node: fx.Node) -> None:
    """norm(residual + gate * x) * scale + shift. The sum is a result too, since it is the next residual."""
    if node.target not in _NORMS or len((given := arguments(node))["normalized_shape"]) != 1:
        return
    last, scale, shift = _modulation(node)
    total = given["input"]
    later = _nodes_after(last)
    terms = _multiply_add(total) if all(user is node or user in later for user in total.users) else None
    norm = node.target is aten.rms_norm.default, given["weight"], given.get("bias"), given["eps"]
    with node.graph.inserting_before(last):
        both = node.graph.call_function(plain.layer_norm, (*(terms or (total, None, None)), *norm, scale, shift))
        if terms:
            total.replace_all_uses_with(node.graph.call_function(operator.getitem, (both, 0)), later.__contains__)
    replace(last, operator.getitem, both, 1)


def _modulation(norm: fx.Node) -> tuple[fx.Node, Any, Any]:
    """The last node of `norm * scale + shift`, with the scale and the shift."""
    user = only_user(norm)
    for last in (user, user and only_user(user)):
        x, scale, shift = (last and _multiply_add(last)) or (None, None, None)
        if last and scale is not None and (x is norm) != (scale is norm) and shift is not norm:
            return last, scale if x is norm else x, shift
    return norm, None, None


def _gated_sum(node: fx.Node) -> None:
    terms = _multiply_add(node)
    if terms and terms[1] is not None:
        replace(node, plain.gated_sum, *terms)


def _multiply_add(node: fx.Node) -> tuple[fx.Node, fx.Node | None, fx.Node] | None:
    """`node` as x * gate + residual."""
    if node.target is aten.addcmul.default:
        residual, x, gate, factor = arguments(node).values()
        return (x, gate, residual) if factor == 1 else None
    terms = _terms(node) if node.target is aten.add.Tensor else None
    for product, residual in (terms, terms[::-1]) if terms else ():
        if _is_only_for(product, node, aten.mul.Tensor) and (factors := _terms(product)):
            return *factors, residual
    return terms and (terms[0], None, terms[1])


def _gated_unit(node: fx.Node) -> None:
    factors = _terms(node) if node.target is aten.mul.Tensor else None
    for x, gate in (factors, factors[::-1]) if factors else ():
        if only_user(gate) is node and (activation := activation_name(gate)):
            replace(node, plain.gated_unit, x, gate.args[0], activation)
            return


def _append_activated(node: fx.Node) -> None:
    if node.target is aten.cat.default:
        parts, axis = arguments(node).values()
        if len(set(parts)) == len(parts) == 2 and only_user(parts[1]) is node and activation_name(parts[1]):
            replace(node, plain.append_activated, parts[0], parts[1].args[0], activation_name(parts[1]), axis)


def _terms(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The two different tensors of a plain sum or product."""
    first, second, *alpha = arguments(node).values()
    return (first, second) if _is_tensor(second) and first is not second and alpha in ([], [1]) else None


def _is_tensor(value: Any) -> bool:
    """Arithmetic on sizes is done by Python's functions, and begins at `sym_size`."""
    if not isinstance(value, fx.Node):
        return False
    if value.target is operator.getitem or value.op == "placeholder":
        return True
    returns = getattr(getattr(value.target, "_schema", None), "returns", None)
    return str(returns[0].type) == "Tensor" if returns else value.target.__module__ == plain.__name__


def _is_only_for(node: fx.Node, user: fx.Node, target: Any) -> bool:
    return node.target is target and only_user(node) is user


def _nodes_after(node: fx.Node) -> set[fx.Node]:
    nodes = list(node.graph.nodes)
    return set(nodes[nodes.index(node) + 1 :])
