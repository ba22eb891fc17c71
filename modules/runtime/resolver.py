"""Finds the capture that fits a call of one module structure, or makes it."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.blueprint import FIXED_NUMBERS, Call, Structure
from ..graph.capture import NeedsValues, capture
from ..graph.errors import KeepsState, Uncapturable
from ..graph.fingerprint import digest
from . import status, versions
from .invocation import AsStock
from .library import Family, Variant, remember
from .run import Run

MAX_CAPTURES = 32
# How long to wait for another server that is capturing the same block.
_CLAIM_SECONDS = 60
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Resolver:
    def __init__(self, module: nn.Module, name: str, run: Run, attempts: int) -> None:
        self._name = name
        self._module = module
        self._host = run.host
        self._library = run.library
        # Of this module, under this structure and earlier ones.
        self.attempts = attempts
        self.structure = Structure(module, run.host)
        self._digest = digest(self.structure.blueprint)
        self._options_position, self._options_default_to_empty = _options_parameter(run.host.options_name, module)
        self._families: dict[Any, Family] = {}
        self._keys: dict[Any, str] = {}

    def is_current(self, run: Run) -> bool:
        return run.library is self._library and type(run.host) is type(self._host) and self.structure.holds()

    def describe(self, arguments: Arguments) -> tuple[Family, Call]:
        """Raises if such a call is known to have no capture."""
        if self.structure.obstacle is not None:
            raise Uncapturable(self.structure.obstacle)
        arguments, options = self._with_options(*arguments)
        shown = None if options is None else self._host.options(self._module, options)
        call = Call(*arguments, options, shown)
        if call.lists and (reason := self._library.cache_keepers.get((self.structure.blueprint[1], call.lists))):
            raise Uncapturable(reason)
        family = self._families.get(call.blueprint)
        if family is None:
            family = self._library.family(digest([self._digest, call.blueprint]))
            remember(self._families, call.blueprint, family)
        if family.refusal is not None:
            raise Uncapturable(family.refusal)
        if family.revealed:
            call = Call(*arguments, options, shown, family.revealed, self.structure.withheld)
        if family.refusals and call.blueprint in family.refusals:
            raise AsStock(*family.refusals[call.blueprint])
        return family, call

    def find(self, family: Family, call: Call, weights: list[Tensor]) -> Variant | None:
        return family.find(self._key(call, weights), tuple(tensor.shape for tensor in call.inputs))

    def capture(self, arguments: Arguments, weights: list[Tensor]) -> tuple[Variant, Call]:
        family = self.describe(arguments)[0]
        with self._library.lock, self._library.store.claim(family.key, _CLAIM_SECONDS, self._host.poll):
            family.refresh()
            while True:  # Each round reveals more values, ends in a capture, or makes `describe` raise.
                family, call = self.describe(arguments)
                variant = self.find(family, call, weights) or self._try_capture(family, call, weights)
                if variant is not None:
                    return variant, call

    def _try_capture(self, family: Family, call: Call, weights: list[Tensor]) -> Variant | None:
        if max(self.attempts, self._library.capture_attempts[self._digest]) >= MAX_CAPTURES:
            raise Uncapturable(f"it was called in more than {MAX_CAPTURES} different ways")
        variant = None
        is_known = self._library.capture_attempts[self._digest] > 0
        cause = family.cause_of_capture(self._key(call, weights)) or (
            "its arguments or the patches on it are of a new kind" if is_known else "no graph for it is in the cache"
        )
        try:
            with status.compiling(self._name, "capture", cause):
                blind = self._host.blind_modules
                captured = capture(self.structure.blueprint, call.blueprint, call.inputs, weights, blind)
        except NeedsValues as needed:
            family.revealed |= set(needed.paths)
            return None
        except KeepsState as obstacle:
            family.refusal = str(obstacle)
            self._library.cache_keepers[self.structure.blueprint[1], call.lists] = str(obstacle)
        except Uncapturable as obstacle:
            family.refusals[call.blueprint] = str(obstacle), False
        except Exception as error:
            if call.has_symbolic_numbers:
                family.revealed |= {FIXED_NUMBERS}
                return None
            status.log.debug("Slipstream's capture failed.", exc_info=True)
            refusal = f"it could not be captured: {status.describe_error(error)}", True
            raise AsStock(*refusal, lambda: family.refusals.update({call.blueprint: refusal})) from None
        else:
            variant = family.add(self._key(call, weights), *captured)
        self.attempts += 1
        self._library.capture_attempts[self._digest] += 1
        return variant

    def _key(self, call: Call, weights: list[Tensor]) -> str:
        signature = (
            call.blueprint,
            torch.get_default_dtype(),
            tuple((tensor.dtype, tensor.device, tensor.ndim) for tensor in call.inputs),
            tuple((weight.dtype, weight.device, weight.shape) for weight in weights),
        )
        key = self._keys.get(signature)
        if key is None:
            key = digest([signature, [versions.accelerator(tensor.device) for tensor in call.inputs]])
            remember(self._keys, signature, key)
        return key

    def _with_options(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Arguments, dict[str, Any] | None]:
        name, position = self._host.options_name or "", self._options_position
        if position is not None and position < len(args):
            options = args[position]
        else:
            if position is not None and name not in kwargs and self._options_default_to_empty:
                kwargs = {**kwargs, name: {}}  # So that the host can add to them.
            options = kwargs.get(name)
        return (args, kwargs), options if type(options) is dict else None


def _options_parameter(name: str | None, module: nn.Module) -> tuple[int | None, bool]:
    """Its position in `forward`, and whether its default is an empty dict."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:] if name else []
    for position, parameter in enumerate(parameters):
        if parameter.name == name and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            return position, type(parameter.default) is dict and not parameter.default
    return None, False
