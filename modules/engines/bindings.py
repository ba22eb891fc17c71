"""torch's Python functions for the commonest operators. A call takes half as long as through `torch.ops`."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

aten = torch.ops.aten
# Each takes the operator's arguments in the operator's order.
_BINDINGS: dict[Any, Any] = {
    aten.add.Tensor: torch.add,
    aten.cat.default: torch.cat,
    aten.chunk.default: torch.chunk,
    aten.layer_norm.default: torch.layer_norm,
    aten.linear.default: functional.linear,
    aten.mul.Tensor: torch.mul,
    aten.permute.default: torch.permute,
    aten.reshape.default: torch.reshape,
    aten.sym_size.int: torch.Tensor.size,
    aten.transpose.int: torch.transpose,
    aten.unsqueeze.default: torch.unsqueeze,
}


def direct(function: Any) -> Any:
    return _BINDINGS.get(function, function)
