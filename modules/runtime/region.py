"""One module's calls: find or make the capture that fits, or run the module as stock does."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.blueprint import Call, OwnCall, Structure
from ..graph.capture import NeedsOptions, capture
from ..graph.errors import Uncapturable
from ..graph.fingerprint import digest
from . import status, versions
from .invocation import AsStock, Invocation
from .library import Family, Library, Variant
from .run import Host, Run, current

MAX_CAPTURES = 32
_MAX_REMEMBERED_CALLS = 256


class Region(OwnCall):
    def __init__(self, module: nn.Module, name: str) -> None:
        self.module = module
        self.name = name
        self._described: _Described | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = None if torch.compiler.is_dynamo_compiling() else current.run
        if run is None:
            return self.module._call_impl(*args, **kwargs)
        run.host.poll()
        try:
            invocation = self._invoke(run, args, kwargs)
        except Uncapturable as obstacle:
            refusal = AsStock(str(obstacle), is_failure=False)
        except AsStock as raised:
            refusal = raised.with_traceback(None)
        else:
            return invocation.result()
        # First, so that an error in the model or its input reaches the user as it is, and marks nothing.
        result = self.module._call_impl(*args, **kwargs)
        refusal.remember()
        run.count("eager")
        run.report(self.name, refusal.reason, refusal.is_failure)
        return result

    def _invoke(self, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        described = self._described
        if described is None or not described.is_current(run):
            described = self._described = _Described(self.module, run.host, run.library)
        if described.structure.obstacle is not None:
            raise Uncapturable(described.structure.obstacle)
        family, call = described.describe(args, kwargs)
        _refuse_unsupported_modes(call.inputs, described.structure)
        with run.host.weights(described.structure, call.inputs) as weights:
            variant = family.find(described.key(call, weights), _shapes(call))
            if variant is None:
                variant, call = described.capture(args, kwargs, weights)
            invocation = Invocation(self.module, self.name, run, variant, call, args, kwargs)
            invocation.execute(weights)
        return invocation


class _Described:
    """A region's structure as last described, with the keys made from it."""

    def __init__(self, module: nn.Module, host: Host, library: Library) -> None:
        self._module = module
        self._host = host
        self._library = library
        self.structure = Structure(module, host)
        self._digest = digest(self.structure.blueprint)
        self._options_position = _position_of(host.options_name, module)
        self._families: dict[Any, Family] = {}
        self._keys: dict[Any, str] = {}

    def is_current(self, run: Run) -> bool:
        return run.library is self._library and type(run.host) is type(self._host) and self.structure.holds()

    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Family, Call]:
        position = self._options_position
        options = (
            args[position]
            if position is not None and position < len(args)
            else kwargs.get(self._host.options_name or "")
        )
        options = options if type(options) is dict else None
        shown = None if options is None else self._host.options(self._module, options)
        call = Call(args, kwargs, options, shown, frozenset())
        family = self._families.get(call.blueprint)
        if family is None:
            family = self._library.family(digest([self._digest, call.blueprint]))
            _remember(self._families, call.blueprint, family)
        if family.revealed:
            call = Call(args, kwargs, options, shown, family.revealed)
        if family.refusals and call.blueprint in family.refusals:
            raise AsStock(*family.refusals[call.blueprint])
        return family, call

    def key(self, call: Call, weights: list[Tensor]) -> str:
        inputs = tuple((tensor.dtype, tensor.device, tensor.ndim) for tensor in call.inputs)
        signature = (
            call.blueprint,
            torch.get_default_dtype(),
            inputs,
            tuple((w.dtype, w.device, w.shape) for w in weights),
        )
        key = self._keys.get(signature)
        if key is None:
            key = digest([signature, [versions.accelerator(tensor.device) for tensor in call.inputs]])
            _remember(self._keys, signature, key)
        return key

    def capture(self, args: tuple[Any, ...], kwargs: dict[str, Any], weights: list[Tensor]) -> tuple[Variant, Call]:
        with self._library.lock:
            self.describe(args, kwargs)[0].refresh()
            while True:
                family, call = self.describe(args, kwargs)
                key = self.key(call, weights)
                if (variant := family.find(key, _shapes(call))) is not None:
                    return variant, call
                if self._library.capture_attempts[self._digest] >= MAX_CAPTURES:
                    raise Uncapturable(f"it was called in more than {MAX_CAPTURES} different ways")
                try:
                    captured = capture(
                        self.structure.blueprint, call.blueprint, call.inputs, weights, self._host.blind_modules
                    )
                except NeedsOptions as needed:
                    family.revealed |= set(needed.paths)
                    continue
                except Uncapturable as obstacle:
                    family.refusals[call.blueprint] = str(obstacle), False
                except Exception as error:
                    status.log.debug("Slipstream's capture failed.", exc_info=True)
                    raise self._failed(family, call, error) from None
                else:
                    status.count("compiles")
                    self._library.capture_attempts[self._digest] += 1
                    return family.add(key, *captured), call
                self._library.capture_attempts[self._digest] += 1

    def _failed(self, family: Family, call: Call, error: Exception) -> AsStock:
        reason = f"it could not be captured: {status.describe_error(error)}"
        return AsStock(reason, True, lambda: family.refusals.update({call.blueprint: (reason, True)}))


def _shapes(call: Call) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in call.inputs)


def _remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    if len(table) >= _MAX_REMEMBERED_CALLS:
        table.clear()
    table[key] = value


def _position_of(name: str | None, module: nn.Module) -> int | None:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    return names.index(name) if name in names else None


def _refuse_unsupported_modes(inputs: list[Tensor], structure: Structure) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *structure.weights())):
        raise Uncapturable("gradients are on; call it under torch.no_grad() or torch.inference_mode()")
    if torch._C._is_any_autocast_enabled():
        raise Uncapturable("autocast is on")
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise Uncapturable("a global forward hook is installed")
