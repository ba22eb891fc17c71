"""Splits a program, at fixed sizes, into OneFlow graphs and the torch calls between them."""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import oneflow as flow
import psutil
import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode

from ...graph.passes.aliasing import Aliases
from ...graph.passes.nodes import memory_order
from ...graph.program import Program
from ..interface import OutsideGuards
from . import lowering

MAX_PLANS = 128
# Each graph uses up stream numbers for good, and OneFlow aborts the process when none is left.
MAX_BUILDS = 1200
# A plan keeps all its buffers, so the oldest go early when memory is short.
_SPARE_MEMORY = 3 << 30

_plans: collections.OrderedDict[Any, _Plan] = collections.OrderedDict()
# OneFlow's build state is global.
_lock = threading.RLock()
_failed_builds: list[str] = []
_build_numbers = itertools.count()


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


def torch_operators() -> set[str]:
    """The operators that the cached plans leave to torch, such as "aten.erf.default"."""
    with _lock:
        return {name for plan in _plans.values() for name in plan.torch_operators}


def _memory_is_short(device: torch.device) -> bool:
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    return free < _SPARE_MEMORY


class _Plan:
    def __init__(self, program: Program, tensors: Sequence[torch.Tensor]) -> None:
        module = program.to_module()
        self._graph = module.graph
        # A list of tensors cannot leave a segment, so its items are taken at once.
        for node in self._graph.find_nodes(op="call_function", target=operator.getitem):
            if len(node.all_input_nodes) == 1:
                node.all_input_nodes[0].append(node)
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
        in_torch = {step for step in self._steps if isinstance(step, fx.Node)}
        self.torch_operators = {str(node.target) for node in in_torch if node.target is not operator.getitem}
        # Strides decide whether torch can view a tensor, and so which tensors a write reaches.
        self._layouts = {source: self._examples[source] for node in in_torch for source in node.all_input_nodes}

    def run(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        values: dict[fx.Node, Any] = {**self._sizes, **dict(zip(self._graph.nodes, tensors, strict=False))}
        for step in self._steps:
            if isinstance(step, _Segment):
                step.run(values, self._layouts)
            else:
                args, kwargs = fx.map_arg((step.args, step.kwargs), values.__getitem__)
                values[step] = step.target(*args, **kwargs)  # type: ignore[operator]
        return [values[node] for node in self._graph.output_node().args[0]]  # type: ignore[union-attr,index]

    def _can_lower(self, node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return self._can_lower(node.all_input_nodes[0])
        # OneFlow's tensors never alias, so memory that is written to stays with torch.
        is_written = self._aliases.root(node) in self._aliases.written
        return not is_written and lowering.can_lower(node, self._examples, self._device)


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
                    values[node] = lowering.build(node, values, examples)
                return tuple(values[node] for node in outputs)

        self._inputs, self._outputs = inputs, outputs
        self._graph = Graph()
        self._is_built = False

    def run(self, values: dict[fx.Node, Any], layouts: dict[fx.Node, Any]) -> None:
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
            values[node] = _copy(torch.utils.dlpack.from_dlpack(flow.to_dlpack(result)), layouts.get(node))

    def _build(self, shared: list[Any]) -> Any:
        if _failed_builds:  # After one failure, OneFlow aborts the process at the next build.
            raise RuntimeError(f"OneFlow builds no more plans until a restart, because one failed: {_failed_builds[0]}")
        if next(_build_numbers) >= MAX_BUILDS:
            raise RuntimeError(
                f"OneFlow builds no more plans until a restart, because it has built {MAX_BUILDS} graphs."
            )
        try:
            with warnings.catch_warnings(), _threads_that_do_not_preempt():
                warnings.filterwarnings("ignore", ".*is called in a nn.Graph")
                results = self._graph(*shared)
        except Exception as error:
            _failed_builds.append(str(error))
            raise
        self._is_built = True
        return results


@contextlib.contextmanager
def _threads_that_do_not_preempt() -> Iterator[None]:
    """OneFlow 0.9 starts a job before it records it, and crashes if the job ends in between.

    On busy cores that happens when the job's threads, on waking, push the starting thread aside.
    They inherit this thread's scheduling policy, and under SCHED_BATCH they wait their turn.
    """
    with contextlib.ExitStack() as restore:
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """OneFlow misreads any other strides without an error, even those of an axis of size 1."""
    return tensor.detach().contiguous().view(-1).view(tensor.shape)


def _copy(tensor: torch.Tensor, layout: torch.Tensor | None) -> torch.Tensor:
    """With its axes in the memory order of `layout`."""
    if layout is None:
        return tensor.clone()
    order = memory_order(layout)
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
