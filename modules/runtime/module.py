"""`compile_module`: the same layer for any `torch.nn.Module`, without ComfyUI."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

from torch import nn

from .run import Host, Run
from .settings import Settings
from .tree import Tree

M = TypeVar("M", bound=nn.Module)


def compile_module(module: M, engine: str = "auto", first_run: str | None = None, precision: str = "exact") -> M:
    """Return a twin of `module` whose calls run compiled. The two share all weights and attributes.

    `first_run` is "wait" or "background". By default a named engine is waited for, and `auto` is not.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"compile_module needs a torch.nn.Module, not {type(module).__name__}.")
    settings = Settings(engine, first_run or ("background" if engine == "auto" else "wait"), precision)
    settings.require_engine(next((weight.device.type for weight in module.parameters()), "cpu"))
    original: nn.Module = getattr(type(module), "_slipstream_original", lambda: module)()
    tree = Tree(original, includes_root=True)

    def serve(call: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal tree
        if not tree.watch.holds():
            tree = Tree(original, includes_root=True)
        with tree.serving(Run(settings, Host())):
            return call(*args, **kwargs)

    @functools.wraps(type(original).forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        has_hooks = original._forward_hooks or original._forward_pre_hooks
        return serve(original.forward if has_hooks else original, *args, **kwargs)

    members = {
        "__call__": lambda self, *args, **kwargs: serve(original, *args, **kwargs),
        "forward": forward,
        "__reduce_ex__": lambda self, protocol: (compile_module, (original, engine, settings.first_run, precision)),
        "__module__": type(original).__module__,
        "_slipstream_original": staticmethod(lambda: original),
    }
    twin: M = object.__new__(type(type(original).__name__, (type(original),), members))
    object.__setattr__(twin, "__dict__", vars(original))
    return twin
