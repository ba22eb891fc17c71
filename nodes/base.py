"""What all Slipstream nodes share: their toggles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from comfy_api.latest import io

from ..modules.runtime.settings import ENGINE_CHOICES, FIRST_RUN_CHOICES, Settings


class SlipstreamNode(io.ComfyNode):
    @classmethod
    def schema_with_toggles(cls, name: str, description: str, inputs: list[Any], outputs: list[Any]) -> io.Schema:
        toggles = [
            io.Boolean.Input("enabled", default=True, optional=True, tooltip="Off gives stock's result, bit for bit."),
            io.Combo.Input(
                "engine",
                options=list(ENGINE_CHOICES),
                default="auto",
                optional=True,
                tooltip="auto times the installed engines and keeps the fastest. aten needs no compiler.",
            ),
            io.Combo.Input(
                "first_run",
                options=list(FIRST_RUN_CHOICES),
                default="background",
                optional=True,
                advanced=True,
                tooltip="background starts at once on aten. wait compiles first, and gives repeatable bits.",
            ),
        ]
        return io.Schema(
            node_id=cls.__name__,
            display_name=f"Slipstream {name}",
            category="Slipstream",
            description=description,
            inputs=[*inputs, *toggles],
            outputs=outputs,
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def apply(cls, speed_up: Callable[..., Any], value: Any, enabled: bool = True, **toggles: str) -> Any:
        return speed_up(value, Settings(**toggles), cls.hidden.unique_id) if enabled else value
