"""Splits a program, at fixed sizes, into OneFlow graphs and the torch calls between them."""

from __future__ import annotations

import collections
import itertools
import operator
import threading
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import oneflow as flow
import psutil
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from ...graph.passes.aliasing import Aliases
from ...graph.passes.nodes import arguments, schema_of
from ...graph.program import Program
from ..interface import OutsideGuards
from .engine import DTYPES
from .lowering import LOWERINGS

MAX_PLANS = 128
# A plan keeps all its buffers, so the oldest go early when memory is short.
_SPARE_MEMORY = 3 << 30
_MAX_RANK = 6

_plans: collections.OrderedDict[Any, _Plan] = collections.OrderedDict()
# OneFlow's build state is global.
_lock = threading.RLock()
_failed_builds: list[str] = []


class PlannedProgram:
    def __init__(self, program: Program, on_plan: Callable[[], None]) -> None:
        self._program = program
        self._on_plan = on_plan

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        key = (self._program.digest, *(tensor.shape for tensor in tensors))
        with _lock:
            if key not in _plans:
                while _plans and (len(_plans) >= MAX_PLANS or _memory_is_short(self._program.device)):
                    _plans.popitem(last=False)
                _plans[key] = _Plan(self._program, tensors)
                if _plans[key].uses_oneflow:
                    self._on_plan()
            _plans.move_to_end(key)
            if not _plans[key].uses_oneflow:
                raise OutsideGuards
            return _plans[key].run(tensors)


def release() -> None:
    with _lock:
        _plans.clear()


def _memory_is_short(device: torch.device) -> bool:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    return free < _SPARE_MEMORY


class _Plan:
    def __init__(self, program: Program, tensors: Sequence[torch.Tensor]) -> None:
        module = program.to_module()
        self._graph = module.graph
        interpreter = fx.Interpreter(module, garbage_collect_values=False)
        with FakeTensorMode():
            interpreter.run(
                *(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in tensors)
            )
        self._examples = interpreter.env
        self._sizes = {node: value for node, value in self._examples.items() if isinstance(value, int | float)}
        self._aliases = Aliases(self._graph)
        self._device = program.device
        self._steps: list[fx.Node | _Segment] = []
        calls = [node for node in self._graph.nodes if node.op == "call_function" and node not in self._sizes]
        for is_lowered, group in itertools.groupby(calls, self._can_lower):
            nodes = list(group)
            only_views = all(self._aliases.root(node) is not node for node in nodes)
            self._steps += [_Segment(nodes, self._examples, self._sizes)] if is_lowered and not only_views else nodes
        self.uses_oneflow = any(isinstance(step, _Segment) for step in self._steps)
        self.torch_operators = {str(step.target) for step in self._steps if isinstance(step, fx.Node)}

    def run(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        values: dict[fx.Node, Any] = {**self._sizes, **dict(zip(self._graph.nodes, tensors, strict=False))}
        for step in self._steps:
            if isinstance(step, _Segment):
                step.run(values)
            else:
                args, kwargs = fx.map_arg((step.args, step.kwargs), values.__getitem__)
                values[step] = step.target(*args, **kwargs)  # type: ignore[operator]
        return [values[node] for node in self._graph.output_node().args[0]]  # type: ignore[union-attr,index]

    def _can_lower(self, node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return self._can_lower(node.all_input_nodes[0])
        schema = schema_of(node)
        lowering = LOWERINGS.get(schema.name) if schema is not None else None
        # OneFlow's tensors never alias, so memory that is written to stays with torch.
        if lowering is None or self._aliases.root(node) in self._aliases.written:
            return False
        touched = pytree.tree_leaves([self._examples[other] for other in (node, *node.all_input_nodes)])
        tensors = [x for x in touched if isinstance(x, torch.Tensor)]
        dtype = tensors[0].dtype
        return (
            str(dtype).removeprefix("torch.") in DTYPES[self._device.type]
            and all(
                x.dtype == dtype and x.device == self._device and x.numel() and 0 < x.ndim <= _MAX_RANK for x in tensors
            )
            and lowering.applies(_operands(node, self._examples, self._examples))
        )


class _Segment:
    """Consecutive nodes as one `nn.Graph`. Weights are inputs like any other."""

    def __init__(self, nodes: list[fx.Node], examples: dict[fx.Node, Any], sizes: dict[fx.Node, Any]) -> None:
        inside = set(nodes)
        sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
        inputs = [source for source in sources if source not in inside and source not in sizes]
        outputs = [node for node in nodes if any(user not in inside and user not in sizes for user in node.users)]

        class Graph(flow.nn.Graph):
            def build(self, *tensors: Any) -> tuple[Any, ...]:
                values = {**sizes, **dict(zip(inputs, tensors, strict=True))}
                for node in nodes:
                    if node.target is operator.getitem:
                        values[node] = operator.getitem(*fx.map_arg(node.args, values.__getitem__))
                    else:
                        values[node] = LOWERINGS[schema_of(node).name].build(_operands(node, values, examples))
                return tuple(values[node] for node in outputs)

        self._inputs, self._outputs = inputs, outputs
        self._graph = Graph()
        self._is_built = False

    def run(self, values: dict[fx.Node, Any]) -> None:
        if not self._outputs:
            return
        tensors = [_plain(values[node]) for node in self._inputs]
        # OneFlow has its own streams, so each side finishes before the other starts.
        if tensors[0].is_cuda:
            torch.cuda.current_stream(tensors[0].device).synchronize()
        shared = [flow.from_dlpack(torch.utils.dlpack.to_dlpack(tensor)) for tensor in tensors]
        results = self._graph(*shared) if self._is_built else self._build(shared)
        flow._oneflow_internal.eager.Sync()
        for node, result in zip(self._outputs, results, strict=True):
            # A copy in torch's memory: it may outlive OneFlow's runtime, and the host may resize it.
            values[node] = torch.utils.dlpack.from_dlpack(flow.to_dlpack(result)).clone()

    def _build(self, shared: list[Any]) -> Any:
        if _failed_builds:  # After one failure, OneFlow aborts the process at the next build.
            raise RuntimeError(f"OneFlow builds no more plans until a restart, because one failed: {_failed_builds[0]}")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*is called in a nn.Graph")
                results = self._graph(*shared)
        except Exception as error:
            _failed_builds.append(str(error))
            raise
        self._is_built = True
        return results


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """OneFlow misreads any other strides without an error, even those of an axis of size 1."""
    return tensor.detach().contiguous().view(-1).view(tensor.shape)


def _operands(node: fx.Node, values: dict[fx.Node, Any], examples: dict[fx.Node, Any]) -> types.SimpleNamespace:
    named = fx.map_arg(arguments(node), values.__getitem__)
    return types.SimpleNamespace(**{"x": next(iter(named.values())), **named, "result": examples[node]})
