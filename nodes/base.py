"""What all Slipstream nodes share: their toggles."""

from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..modules.host import gate
from ..modules.runtime.settings import CHOICES, MAX_CACHE_INTERVAL, Settings

_TOOLTIPS = {
    "enabled": "Off gives stock's result, bit for bit.",
    "engine": "auto times the installed engines and keeps the fastest. aten needs no compiler.",
    "first_run": "background starts at once on aten. wait compiles first, and gives repeatable bits.",
    "precision": "exact gives the same picture. fast and 8bit round more coarsely, and change it a little.",
    "step_cache": "Skips the deep blocks where their result can be forecast. Stronger is faster and less exact.",
    "cache_interval": "With step_cache on, runs the deep blocks every Nth step, as DeepCache does. 0 is automatic.",
}


def _choice(name: str, is_advanced: bool = False) -> Any:
    options = list(CHOICES[name])
    return io.Combo.Input(name, options=options, default=options[0], **_common(name, is_advanced))


def _common(name: str, is_advanced: bool = False) -> dict[str, Any]:
    return {"optional": True, "tooltip": _TOOLTIPS[name], "advanced": is_advanced or None}


class SlipstreamNode(io.ComfyNode):
    @classmethod
    def schema_with_toggles(
        cls, name: str, description: str, inputs: list[Any], outputs: list[Any], skips_steps: bool = False, **more: Any
    ) -> io.Schema:
        # Saved workflows hold these values by position, so a new one goes last.
        toggles = [
            io.Boolean.Input("enabled", default=True, **_common("enabled")),
            _choice("engine"),
            _choice("first_run", is_advanced=True),
            _choice("precision"),
        ]
        if skips_steps:
            limits = {"default": 0, "min": 0, "max": MAX_CACHE_INTERVAL}
            toggles += [
                _choice("step_cache"),
                io.Int.Input("cache_interval", **limits, **_common("cache_interval", True)),
            ]
        return io.Schema(
            node_id=cls.__name__,
            display_name=f"Slipstream {name}",
            category="Slipstream",
            description=description,
            inputs=[*inputs, *toggles],
            outputs=outputs,
            hidden=[io.Hidden.unique_id],
            **more,
        )

    @classmethod
    def apply(cls, part: str, value: Any, enabled: bool = True, **toggles: Any) -> Any:
        return gate.speed_up(part, value, Settings(**toggles), cls.hidden.unique_id) if enabled else value
