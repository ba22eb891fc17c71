"""Small helpers for reading and replacing FX nodes."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx


def schema_of(node: fx.Node) -> Any:
    return node.target._schema if isinstance(node.target, torch._ops.OpOverload) else None


def arguments(node: fx.Node) -> dict[str, Any]:
    """All arguments of an operator call by name, defaults included."""
    return {
        argument.name: node.args[index]
        if index < len(node.args)
        else node.kwargs.get(argument.name, argument.default_value)
        for index, argument in enumerate(schema_of(node).arguments)
    }


def is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return arguments(node).get("dropout_p") != 0  # Attention is tagged for its optional dropout.


def value(node: fx.Node) -> Any:
    return node.meta["val"]


def same_size(first: Any, second: Any) -> bool:
    """Equal for every input that passes the guards. Adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(first == second)


def same_shape(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.ndim == second.ndim and all(map(same_size, first.shape, second.shape))


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Its axes, outermost first."""
    strides = [stride if isinstance(stride, int) else stride.node.hint for stride in tensor.stride()]
    return sorted(range(tensor.ndim), key=lambda axis: -strides[axis])


def replace(node: fx.Node, target: Any, *args: Any) -> fx.Node:
    """Compute `node`'s value by another call, in its place."""
    node.target, node.args, node.kwargs = target, args, {}
    return node


def bypass(node: fx.Node) -> None:
    """Remove a node that returns its first argument."""
    node.replace_all_uses_with(node.all_input_nodes[0])
    node.graph.erase_node(node)


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def suits_half_kernels(tensor: torch.Tensor) -> bool:
    """On a CPU they were measured to gain in float16, and to lose in bfloat16."""
    on_tensor_cores = tensor.is_cuda and tensor.dtype in (torch.float16, torch.bfloat16)
    return on_tensor_cores or (tensor.is_cpu and tensor.dtype == torch.float16)


def suits_cpu_kernels(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.dtype == torch.float32 and torch.backends.mkldnn.is_available()
