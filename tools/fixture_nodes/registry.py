"""Turns a plain function into a node."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

NODE_CLASS_MAPPINGS: dict[str, type] = {}
_WIDGETS = {
    "int": ("INT", {"min": -(2**53), "max": 2**53}),
    "float": ("FLOAT", {"min": -1e9, "max": 1e9}),
    "str": ("STRING", {}),
}


def fixture(name: str, returns: str) -> Callable[[Callable[..., Any]], None]:
    """A parameter that is no number or text takes a link of any type."""

    def register(function: Callable[..., Any]) -> None:
        inputs: dict[str, dict[str, Any]] = {"required": {}, "optional": {}}
        for parameter in inspect.signature(function).parameters.values():
            group = "required" if parameter.default is parameter.empty else "optional"
            inputs[group][parameter.name] = _WIDGETS.get(parameter.annotation, ("*", {}))
        members = {
            "INPUT_TYPES": classmethod(lambda cls: inputs),
            "RETURN_TYPES": (returns,),
            "FUNCTION": "run",
            "run": lambda self, **given: (function(**given),),
        }
        NODE_CLASS_MAPPINGS[name] = type(name, (), members)

    return register
