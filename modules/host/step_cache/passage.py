"""One call of the model, in which the spans either run and are recorded, or are skipped."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ...graph.blueprint import CALL_SLOT, OwnCall
from ...graph.errors import Uncapturable
from ...runtime.run import current
from .forecast import sample
from .spans import Span

# Gets the probe, and gives the spans' results if they are to be skipped.
Choose = Callable[[Tensor], list[Tensor] | None]


class Deviation(Exception):
    """The model takes another way than on the recorded steps."""


@dataclass
class Route:
    """What a full step shows about the way through the spans."""

    # By block: its arguments' shapes, and its result with meta tensors in it.
    forms: dict[nn.Module, tuple[list[torch.Size], Any]] = field(default_factory=dict)
    # By span, for each tensor of its result: the argument that it continues, if any.
    origins: dict[Span, list[int | None]] = field(default_factory=dict)

    def shapes(self) -> list[Any]:
        return [(block, shapes) for block, (shapes, _) in self.forms.items()]

    @functools.cached_property
    def key(self) -> str:
        spans = [(len(span), origins) for span, origins in self.origins.items()]
        return repr([spans, [shapes for shapes, _ in self.forms.values()]])


class Passage:
    """Without `choose` it is a full step, which can be replayed once the route is known."""

    def __init__(
        self, spans: Sequence[Span], known: Route | None, choose: Choose | None, repeated: Passage | None = None
    ) -> None:
        self._bases = iter(repeated.bases if repeated else ())
        self._spans = spans
        self._known = known
        self._choose = choose
        self._entries: dict[Span, list[Tensor]] = {}
        self._forecast: Iterator[Tensor] | None = None
        self.route = Route()
        self.results: list[Tensor] = []  # What each span added to its input. Only that is forecast.
        self._findings: dict[str, Any] = {"probe": None, "known blocks": 0}  # Where a replay can write them.
        # For a repeat, which must be free of rounding: the outputs, and the inputs that they continue.
        self.outputs: list[Tensor] = []
        self.bases: list[Tensor | None] = []

    @property
    def probe(self) -> Tensor | None:
        return self._findings["probe"]

    @property
    def was_replayed(self) -> bool:
        """Along the known route. No gate has seen it."""
        blocks = self._findings["known blocks"]
        return self._known is not None and not self.route.forms and blocks == len(self._known.forms)

    @property
    def was_skipped(self) -> bool:
        return self._forecast is not None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """In front of any regions. The loop between blocks, with its ControlNets and patches, stays the host's."""
        gates = [_Gate(self, span, block) for span in self._spans for block in span]
        outer, current.hidden_argument = current.hidden_argument, self._as_argument
        try:
            for gate in gates:
                vars(gate.block)[CALL_SLOT] = gate
            yield
        finally:
            current.hidden_argument = outer
            for gate in gates:
                if gate.inner is None:
                    vars(gate.block).pop(CALL_SLOT, None)
                else:
                    vars(gate.block)[CALL_SLOT] = gate.inner

    def through(self, span: Span, block: nn.Module, run: Callable[[], Any], arguments: list[Tensor]) -> Any:
        shapes = [tensor.shape for tensor in arguments]
        if block is span[0]:
            if self._choose and not self._entries and self._known and self._is_known(block, shapes):
                probe = self._findings["probe"] = _probe(arguments, self._known.origins.get(span, []))
                forecast = None if probe is None else self._choose(probe)
                self._forecast = None if forecast is None else iter(forecast)
            # Blocks add to their arguments in place.
            self._entries[span] = arguments if self.was_skipped else [tensor.clone() for tensor in arguments]
        if self.was_skipped:
            return self._skip(span, block, shapes, arguments)
        result = run()
        if self._known and self._is_known(block, shapes):
            self.route.forms[block] = self._known.forms[block]
            self._findings["known blocks"] += 1
        else:
            self.route.forms[block] = shapes, pytree.tree_map_only(Tensor, lambda x: x.to("meta"), result)
        if block is span[-1] and span in self._entries:
            self._record(span, _tensors(pytree.tree_leaves(result)))
        return result

    def _as_argument(self) -> Any:
        if self._choose or self._known is None or self.probe is not None:  # A wrapper may call the model twice.
            raise Uncapturable("the step cache has to watch its blocks")
        return self._known.key, self._findings, self.results

    def _is_known(self, block: nn.Module, shapes: list[torch.Size]) -> bool:
        return self._known is not None and block in self._known.forms and self._known.forms[block][0] == shapes

    def _record(self, span: Span, outputs: list[Tensor]) -> None:
        entry = self._entries[span]
        known = self._known or Route()
        origins = known.origins.get(span) if known.shapes()[: len(self.route.forms)] == self.route.shapes() else None
        origins = self.route.origins[span] = origins or [_origin(output, entry) for output in outputs]
        if span is next(iter(self._entries)):
            self._findings["probe"] = _probe(entry, origins)
        for output, origin in zip(outputs, origins, strict=True):
            base = None if origin is None else entry[origin]
            self.outputs.append(output.clone())
            self.bases.append(base)
            self.results.append(output.clone() if base is None else output - base)
        entry.clear()

    def _skip(self, span: Span, block: nn.Module, shapes: list[torch.Size], arguments: list[Tensor]) -> Any:
        assert self._known is not None and self._forecast is not None
        if not self._is_known(block, shapes) or span not in self._entries or span not in self._known.origins:
            raise Deviation
        form, forecast = self._known.forms[block][1], self._forecast
        if block is not span[-1]:
            return pytree.tree_map_only(Tensor, lambda x: torch.zeros_like(x, device=arguments[0].device), form)
        origins = iter(self._known.origins[span])

        def foreseen(meta: Tensor) -> Tensor:
            result, origin = next(forecast, None), next(origins, None)
            if result is None or result.shape != meta.shape:
                raise Deviation
            base = next(self._bases, None)
            if origin is None:
                return result
            entry = self._entries[span][origin]
            return result.add_(entry if base is None else entry - base)

        return pytree.tree_map_only(Tensor, foreseen, form)


class _Gate(OwnCall):
    def __init__(self, passage: Passage, span: Span, block: nn.Module) -> None:
        self._passage = passage
        self._span = span
        self.block = block
        self.inner = vars(block).get(CALL_SLOT)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.inner or self.block._call_impl
        if current.run is None or current.run.host.recording():
            return call(*args, **kwargs)
        arguments = _tensors([*args, *kwargs.values()])
        return self._passage.through(self._span, self.block, lambda: call(*args, **kwargs), arguments)


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    flat = (item for value in values for item in (value if type(value) in (tuple, list) else [value]))
    return [item for item in flat if isinstance(item, Tensor)]


def _origin(output: Tensor, arguments: list[Tensor]) -> int | None:
    """Text and image may have equal shapes, so the nearest one counts."""
    alike = [index for index, x in enumerate(arguments) if x.shape == output.shape and x.is_floating_point()]
    return min(alike, key=lambda index: float(sample(arguments[index] - output).norm()), default=None)


def _probe(arguments: list[Tensor], origins: list[int | None]) -> Tensor | None:
    samples = [sample(arguments[origin]) for origin in origins if origin is not None]
    return torch.cat(samples) if samples else None
