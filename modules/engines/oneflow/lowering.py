"""Decides whether OneFlow can run a node, and builds it from the table."""

from __future__ import annotations

import operator
import types
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from ...graph.passes.nodes import arguments, schema_of
from . import arithmetic, kitchen, shapes  # noqa: F401 (they fill the table)
from .engine import DTYPES
from .table import LOWERINGS

Values = dict[fx.Node, Any]
_MAX_RANK = 6


def can_lower(node: fx.Node, examples: Values, device: torch.device) -> bool:
    schema = schema_of(node)
    if schema is None or schema.name not in LOWERINGS:
        return False
    touched = pytree.tree_leaves([examples[other] for other in (node, *node.all_input_nodes)])
    tensors = [x for x in touched if isinstance(x, torch.Tensor)]
    dtype = tensors[0].dtype
    return (
        str(dtype).removeprefix("torch.") in DTYPES[device.type]
        and all(x.dtype == dtype and x.device == device and x.numel() and 0 < x.ndim <= _MAX_RANK for x in tensors)
        and LOWERINGS[schema.name].applies(_operands(node, examples, examples))
    )


def build(node: fx.Node, values: Values, examples: Values) -> Any:
    """`values` holds OneFlow's tensors, inside `nn.Graph.build`."""
    if node.target is operator.getitem:
        return operator.getitem(*fx.map_arg(node.args, values.__getitem__))
    return LOWERINGS[schema_of(node).name].build(_operands(node, values, examples))


def _operands(node: fx.Node, values: Values, examples: Values) -> types.SimpleNamespace:
    named = fx.map_arg(arguments(node), values.__getitem__)
    return types.SimpleNamespace(**{"x": next(iter(named.values())), **named, "result": examples[node]})
