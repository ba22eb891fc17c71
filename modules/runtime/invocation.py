"""One compiled call: run the program, check it on first use, and give back what stock would have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..engines.interface import OutsideGuards
from ..engines.kernels import memory
from ..engines.opaque import listener
from ..graph.blueprint import Call
from ..graph.values import decode
from . import check, status
from .executable import ALWAYS_READY
from .library import Variant
from .run import Run, running
from .tally import Use

# A first call this short is mostly set-up, so stock is timed once more.
_COLD_SECONDS = 0.05
_SLOWER = "it is no faster compiled at this size"


class AsStock(Exception):
    """The call is to run as stock does. `remember` is called once stock has shown the call to be valid."""

    def __init__(
        self, reason: str, is_failure: bool, remember: Callable[[], None] = lambda: None, with_layers: bool = False
    ) -> None:
        self.with_layers = with_layers  # The regions inside it run as stock too.
        self.reason = reason
        self.is_failure = is_failure
        self.remember = remember


class Invocation:
    def __init__(
        self, module: nn.Module, name: str, run: Run, variant: Variant, call: Call, args: Any, kwargs: Any
    ) -> None:
        assert variant.executable is not None
        self._stock = lambda: module._call_impl(*args, **kwargs)
        self._name = name
        self._run = run
        self._variant = variant
        self._capture = variant.capture
        self._executable = variant.executable
        self._call = call
        self._sizes = tuple(tensor.shape for tensor in call.inputs)
        self._needs_check = False

    def execute(self, weights: list[Tensor]) -> None:
        """Changes nothing that the caller can see: programs are pure."""
        self._refuse_known_obstacles()
        literals = [
            torch.tensor(values, dtype=dtype, device=device)
            for values, dtype, device in decode(self._capture.literals, int)
        ]
        tensors = [*self._call.inputs, *weights, *literals]
        self._operands = [tensors[index] for index in self._capture.used]
        self._engine = self._run.engine_for(self._executable, (self._name, self._operands))
        for engine, reason in [*self._executable.failures.items(), *status.broken_engines.items()]:
            if self._run.settings.engine in ("auto", engine):
                self._run.report(engine if engine in status.broken_engines else self._name, reason, is_failure=True)
        self._may_lose = self._run.settings.may_lose
        self._races = self._variant.races.setdefault(self._engine, {})
        self._race = self._races.get(self._sizes)
        if self._may_lose and self._race is not None and self._race.is_lost:
            raise AsStock(_SLOWER, is_failure=False, with_layers=True)
        try:
            try:
                self._execute_on_engine()
            except OutsideGuards:
                self._engine = ALWAYS_READY
                self._execute_on_engine()
        except Exception as error:
            # Out of memory is the host's to handle: stock then raises it too, or fits.
            is_passing = isinstance(error, torch.OutOfMemoryError | MemoryError)
            self._run.tally.doubts += 1
            reason = f"{self._engine} failed to run it: {status.describe_error(error)}"
            status.log.debug("Slipstream's engine failed.", exc_info=True)
            raise AsStock(reason, True, lambda: None if is_passing else self._drop_engine(reason)) from None

    def result(self) -> Any:
        value, writes = decode(self._capture.result, self._resolve)
        if self._needs_check:
            expected, flaw = self._compare_with_stock(value)
            if flaw is not None:
                reason = f"{self._engine} failed the first-use check: {flaw}"
                self._drop_engine(reason)
                self._run.count(Use("eager"))
                self._run.report(self._name, reason, is_failure=True)
                return expected
        for input_index, output_index in self._capture.mutated:
            self._call.inputs[input_index].copy_(self._outputs[output_index])
        if writes:
            self._call.options.update(writes)
        race = self._races.get(self._sizes) or next(iter(self._races.values()), None)
        self._run.count(Use(self._engine, self._variant, race))
        return value

    def _refuse_known_obstacles(self) -> None:
        if self._variant.failure is not None:
            raise AsStock(self._variant.failure, is_failure=True)
        for index, _ in self._capture.mutated:
            written = self._call.inputs[index]
            sharers = sum(
                other.untyped_storage()._cdata == written.untyped_storage()._cdata for other in self._call.inputs
            )
            if sharers > 1 or not written.is_contiguous():
                raise AsStock("it writes to an argument that is aliased or not contiguous", is_failure=False)

    def _execute_on_engine(self) -> None:
        device = self._executable.program.device
        self._needs_check = self._engine not in self._variant.checked_engines or self._needs_race()
        is_racing = self._race is not None and self._race.is_open
        self._run.tally.doubts += self._needs_check or (self._may_lose and is_racing and self._race.is_behind)  # type: ignore[union-attr]
        if self._needs_check:
            with check.same_noise(device):  # Stock draws the same noise afterwards, and moves the generator on.
                self._seconds = check.seconds_for(self._compute, device)
        elif self._race is not None and is_racing and listener.record is None:
            self._race.record(check.seconds_for(self._compute, device))
        else:
            self._compute()

    def _needs_race(self) -> bool:
        return self._may_lose and self._race is None and any(race.is_lost for race in self._races.values())

    def _compute(self) -> None:
        specs = self._executable.program.inputs
        inputs = [
            x.contiguous() if spec.is_weight else memory.in_order(x, spec.memory_order)
            for x, spec in zip(self._operands, specs, strict=True)
        ]
        with torch.no_grad():
            outputs = self._executable.runner(self._engine)(inputs)
        # In stock's layout, which the code after the region may rely on, as `view` does.
        self._outputs = list(map(memory.in_order, outputs, self._capture.layouts))

    def _compare_with_stock(self, value: Any) -> tuple[Any, str | None]:
        results, device = [], self._executable.program.device
        with running(None):
            seconds = check.seconds_for(lambda: results.append(self._stock()), device)
        ours = [value, [self._outputs[output] for _, output in self._capture.mutated]]
        stock = [results[0], [self._call.inputs[written] for written, _ in self._capture.mutated]]
        flaw = check.difference(ours, stock, self._operands, self._variant.precision)
        if flaw is None:
            self._run.tally.first_uses[self._variant.source] += not self._variant.checked_engines
            self._variant.checked_engines.add(self._engine)
            if seconds < _COLD_SECONDS:
                with running(None), check.same_noise(device):
                    seconds = min(seconds, check.seconds_for(self._stock, device))
            race = self._races[self._sizes] = check.Race(seconds)
            race.record(self._seconds)
        return results[0], flaw

    def _drop_engine(self, reason: str) -> None:
        if self._engine == ALWAYS_READY:
            self._variant.failure = reason
        else:
            self._executable.failures[self._engine] = reason

    def _resolve(self, pointer: Sequence[Any]) -> Any:
        match pointer:
            case "output", index:
                return self._outputs[index]
            case "input", index:
                return self._call.inputs[index]
            case "size", index, axis:
                return self._call.inputs[index].shape[axis]
        return pointer[1]
