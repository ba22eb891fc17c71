"""A graph as plain data: what the store keeps and every engine runs.

A program is a pure function from tensors to tensors. It holds no weights and no concrete sizes.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import fx

from . import ops as ops  # Programs name these operators, so loading one must register them.
from .errors import Uncapturable
from .fingerprint import digest
from .values import Json, decode, encode

_OPERATORS = "add sub mul floordiv truediv mod pow neg eq ne lt le gt ge and_ or_ getitem"
_SIZE_FUNCTIONS: dict[str, Any] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{f"sym_{name}": getattr(torch, f"sym_{name}") for name in ("max", "min", "float", "int", "not", "sqrt")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc")},
    "round": round,
}
_SIZE_FUNCTION_NAMES = {function: name for name, function in _SIZE_FUNCTIONS.items()}
# Set on a placeholder's `meta` by the capture and by the layout pass.
IS_WEIGHT = "slipstream_weight"
CHANNELS_LAST = "slipstream_channels_last"


@dataclass(frozen=True)
class Input:
    shape: list[int | str]  # Equal names are equal sizes.
    dtype: str
    device: str
    is_weight: bool
    channels_last: bool

    @functools.cached_property
    def memory_order(self) -> tuple[int, ...]:
        return (0, 2, 3, 1) if self.channels_last else tuple(range(len(self.shape)))

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format


@dataclass(frozen=True)
class Program:
    inputs: list[Input]
    steps: list[Json]  # Each is [operator, args, kwargs]. A reference counts inputs first, then steps.
    outputs: Json

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.to_json())

    @functools.cached_property
    def device(self) -> torch.device:
        devices = [torch.device(spec.device) for spec in self.inputs]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    @property
    def libraries(self) -> set[str]:
        """The namespaces of other packages' operators, such as `comfy_kitchen`."""
        return {name.partition(".")[0] for name, _, _ in self.steps if "." in name} - {"aten", "prims", "slipstream"}

    def to_json(self) -> Json:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Json) -> Program:
        return cls([Input(**spec) for spec in data["inputs"]], data["steps"], data["outputs"])

    def to_graph(self) -> fx.Graph:
        graph = fx.Graph()
        nodes = [graph.placeholder(f"input_{index}") for index in range(len(self.inputs))]
        for name, args, kwargs in self.steps:
            decoded_args, decoded_kwargs = decode([args, kwargs], nodes.__getitem__)
            nodes.append(graph.call_function(_find_operator(name), decoded_args, decoded_kwargs))
        graph.output(decode(self.outputs, nodes.__getitem__))
        return graph

    def to_module(self) -> fx.GraphModule:
        return fx.GraphModule(torch.nn.Module(), self.to_graph())

    @classmethod
    def from_graph(cls, graph: fx.Graph) -> Program:
        """`graph` needs `meta["val"]` on its placeholders."""
        numbers = {node: number for number, node in enumerate(graph.nodes)}
        symbols: dict[str, str] = {}

        def reference(value: Any) -> int | None:
            return numbers[value] if isinstance(value, fx.Node) else None

        def size(value: int | torch.SymInt) -> int | str:
            text = str(value if isinstance(value, int) else value.node.expr)
            return int(text) if text.isdigit() else symbols.setdefault(text, f"s{len(symbols)}")

        inputs, steps, outputs = [], [], None
        for node in graph.nodes:
            if node.op == "placeholder":
                tensor = node.meta["val"]
                dtype = str(tensor.dtype).removeprefix("torch.")
                flags = IS_WEIGHT in node.meta, CHANNELS_LAST in node.meta
                inputs.append(Input(list(map(size, tensor.shape)), dtype, str(tensor.device), *flags))
            elif node.op == "output":
                outputs = encode(tuple(node.args[0]), reference)
            else:
                steps.append([operator_name(node), encode(node.args, reference), encode(node.kwargs, reference)])
        return cls(inputs, steps, outputs)


def operator_name(node: fx.Node) -> str:
    if isinstance(node.target, torch._ops.OpOverload):
        return str(node.target)
    if node.target in _SIZE_FUNCTION_NAMES:
        return _SIZE_FUNCTION_NAMES[node.target]
    raise Uncapturable(f"it calls {getattr(node.target, '__name__', node.target)}, which is not a torch operator")


def _find_operator(name: str) -> Any:
    return _SIZE_FUNCTIONS.get(name) or functools.reduce(getattr, name.split("."), torch.ops)
