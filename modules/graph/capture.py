"""Captures one module call as a program, with everything needed to use it for other calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from . import passes, reads
from .blueprint import Blueprint, Path
from .errors import KeepsState, Uncapturable
from .passes.aliasing import Aliases, mark_copies
from .passes.cleanup import remove_identities
from .passes.mutation import return_mutated_inputs
from .passes.nodes import memory_order
from .program import IS_WEIGHT, Program
from .standin import Placeholder, StandIns, Touched
from .tracing import Tracer
from .values import Json, encode
from .watch import Watch

_MAX_LITERAL_ELEMENTS = 1024
_DATA_DEPENDENT = ("DataDependentOutputException", "DynamicOutputShapeException", "GuardOnDataDependentSymNode")


class NeedsValues(Exception):
    """The code read values that were withheld. Capture again with these revealed."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths


@dataclass(frozen=True)
class Capture:
    """How a call maps to a program. A call's tensors are its inputs, then its weights, then `literals`."""

    program: str  # The program's digest. Equal blocks, and often unequal ones, share it.
    used: list[int]  # Which of the call's tensors the program takes.
    literals: list[Json]  # Tensors that the code wrote out, as [values, dtype, device].
    guards: str  # Over the sizes of the inputs.
    reads: list[reads.Read]
    read_values: str
    result: Json  # [return value, options written], pointing at ["output" | "input", i] and ["size", i, axis].
    mutated: list[list[int]]  # [input, output]: the output is that input's new content.
    layouts: list[list[int]]  # For each output, its axes in stock's memory order.


def capture(
    structure: Blueprint,
    call: Blueprint,
    inputs: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    blind_modules: frozenset[str] = frozenset(),
) -> tuple[Capture, Program]:
    tracer = Tracer()
    fake_inputs = [tracer.tensor(list(map(tracer.size, real.shape)), real.dtype, real.device) for real in inputs]
    fake_weights = [tracer.tensor(real.shape, real.dtype, real.device) for real in weights]
    stand_ins = StandIns(dict(call[2]), blind_modules)
    results = _Results()

    def forward(*tensors: torch.Tensor) -> list[torch.Tensor]:
        arguments = tensors[: len(inputs)]
        module = stand_ins.build(structure, tensors[len(inputs) :])
        args = [stand_ins.build(arg, arguments) for arg in call[0]]
        kwargs = {name: stand_ins.build(arg, arguments) for name, arg in call[1]}
        with reads.recording() as results.ran:
            value = module.forward(*args, **kwargs)
        if stand_ins.state_changed():
            raise KeepsState("it changes its own attributes or its arguments")
        return results.collect([value, stand_ins.option_writes()], arguments)

    try:
        traced = tracer.trace(forward, fake_inputs + fake_weights)
    except (Exception, Touched) as error:
        _raise_if_touched(stand_ins)
        if type(error).__name__ in _DATA_DEPENDENT:
            raise Uncapturable("its control flow or sizes depend on the values in a tensor") from error
        if "convert all Tensors to FakeTensors" in str(error):
            raise Uncapturable("it uses a tensor that is neither an argument nor held by the module") from error
        raise
    _raise_if_touched(stand_ins)  # The model may have caught `Touched`.

    graph = traced.graph
    for node in graph.find_nodes(op="placeholder")[len(inputs) :]:
        node.meta[IS_WEIGHT] = True
    literals = _lift_literals(traced)
    mark_copies(graph)
    # Early, because tracing makes an idle dropout a copy, where torch returns the tensor itself.
    remove_identities(graph)
    mutated = return_mutated_inputs(graph)
    _refuse_returned_views(graph)
    outputs = graph.output_node().args[0]
    layouts = [memory_order(node.meta["val"]) for node in outputs]  # type: ignore[union-attr]
    with tracer.computing_shapes():
        passes.rewrite(graph)
    used = _drop_unused_inputs(graph)
    program = Program.from_graph(graph)
    found = reads.reads_of(results.ran)
    read_values = reads.current_values(found, Watch())
    guards = tracer.guards(fake_inputs)
    return Capture(program.digest, used, literals, guards, found, read_values, results.json, mutated, layouts), program


class _Results:
    """Splits a forward's result into output tensors and the JSON around them."""

    def __init__(self) -> None:
        self.json: Json = None
        self.ran: reads.Ran = []

    def collect(self, result: Any, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        outputs: list[torch.Tensor] = []
        pointers = {id(tensor): ["input", index] for index, tensor in enumerate(inputs)}
        sizes = {
            str(size): ["size", index, axis]
            for index, tensor in enumerate(inputs)
            for axis, size in enumerate(tensor.shape)
        }

        def reference(value: Any) -> Json | None:
            if type(value) is Placeholder:
                value._use()
            if isinstance(value, torch.SymInt):
                return sizes.get(str(value)) or ["number", int(value)]
            if isinstance(value, torch.Tensor) and id(value) not in pointers:
                pointers[id(value)] = ["output", len(outputs)]
                outputs.append(value)
            return pointers.get(id(value))

        self.json = encode(result, reference)
        return outputs


def _raise_if_touched(stand_ins: StandIns) -> None:
    if stand_ins.foreign:
        raise Uncapturable(stand_ins.foreign[0]) from None
    if stand_ins.needed:
        raise NeedsValues(stand_ins.needed) from None


def _lift_literals(traced: fx.GraphModule) -> list[Json]:
    """Turn each `torch.tensor([...])` in the code into one more input."""
    literals: list[Json] = []
    graph = traced.graph
    for node in graph.find_nodes(op="get_attr"):
        tensor = getattr(traced, node.target)
        is_literal = all(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
        if not is_literal or tensor.numel() > _MAX_LITERAL_ELEMENTS:
            raise Uncapturable("it uses a tensor that is neither an argument nor held by the module")
        with graph.inserting_before(next(other for other in graph.nodes if other.op != "placeholder")):
            placeholder = graph.placeholder(f"literal_{len(literals)}")
        placeholder.meta.update({"val": tensor, IS_WEIGHT: True})
        for user in node.users:
            user.target = torch.ops.aten.clone.default
        node.replace_all_uses_with(placeholder)
        graph.erase_node(node)
        literals.append(encode([tensor.tolist(), tensor.dtype, tensor.device], lambda value: None))
    return literals


def _refuse_returned_views(graph: fx.Graph) -> None:
    """Engines return fresh tensors, so a caller's later write would miss the tensor that stock shares."""
    aliases = Aliases(graph, certain_only=True)
    roots = [aliases.root(node) for node in graph.output_node().all_input_nodes]
    if any(root.op == "placeholder" for root in roots):
        raise Uncapturable("it returns a view of an argument or a weight")


def _drop_unused_inputs(graph: fx.Graph) -> list[int]:
    placeholders = graph.find_nodes(op="placeholder")
    for node in placeholders:
        if not node.users:
            graph.erase_node(node)
    return [index for index, node in enumerate(placeholders) if node.users]
