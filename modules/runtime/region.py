"""One module's calls: compiled where a capture fits, and as stock does where none can."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from ..graph.blueprint import OwnCall
from ..graph.errors import Uncapturable
from .invocation import AsStock, Invocation
from .resolver import Arguments, Resolver
from .run import Run, current, running
from .tally import Use


class Region(OwnCall):
    def __init__(self, module: nn.Module, name: str) -> None:
        self.module = module
        self.name = name
        self._resolver: Resolver | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run = None if torch.compiler.is_dynamo_compiling() else current.run
        if run is None:
            return self.module._call_impl(*args, **kwargs)
        run.host.poll()
        try:
            if (recording := run.host.recording()) is not None:
                raise AsStock(recording, is_failure=False, with_layers=True)
            invocation = self._invoke(run, (args, kwargs))
        except Uncapturable as obstacle:
            refusal = AsStock(str(obstacle), is_failure=False)
        except AsStock as raised:
            # Tracebacks hold tensors, and stock may need their memory.
            refusal, raised.__context__ = raised.with_traceback(None), None
        else:
            return invocation.result()
        # First, so that an error in the model or its input reaches the user as it is, and marks nothing.
        with running(None if refusal.with_layers else run):
            result = self.module._call_impl(*args, **kwargs)
        refusal.remember()
        run.count(Use("eager"))
        run.report(self.name, refusal.reason, refusal.is_failure)
        return result

    def _invoke(self, run: Run, arguments: Arguments) -> Invocation:
        resolver = self._resolver
        if resolver is None or not resolver.is_current(run):
            resolver = self._resolver = Resolver(self.module, self.name, run, resolver.attempts if resolver else 0)
        family, call = resolver.describe(arguments)
        if torch.is_grad_enabled() and any(x.requires_grad for x in (*call.inputs, *resolver.structure.weights())):
            raise Uncapturable("gradients are on; call it under torch.no_grad() or torch.inference_mode()")
        refuse_unsupported_modes()
        with run.host.weights(resolver.structure, call.inputs) as weights:
            variant = resolver.find(family, call, weights)
            if variant is None:
                run.tally.doubts += 1
                with _disable_current_modes():  # A recording, for one, must not meet the tracer's tensors.
                    variant, call = resolver.capture(arguments, weights)
            invocation = Invocation(self.module, self.name, run, run.at_precision(variant), call, *arguments)
            invocation.execute(weights)
        return invocation


def refuse_unsupported_modes() -> None:
    if torch._C._is_any_autocast_enabled():
        raise Uncapturable("autocast is on")
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise Uncapturable("a global forward hook is installed")
