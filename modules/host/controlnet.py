"""Attaches to a ControlNet, Control-LoRA or T2I adapter."""

from __future__ import annotations

import contextlib
from typing import Any

from comfy.controlnet import ControlBase
from torch import nn

from ..runtime.settings import Settings
from .mixins import SpedUp, mix_in
from .session import Session, require


def speed_up_control_net(control_net: ControlBase, settings: Settings, node_id: str | None = None) -> ControlBase:
    require(control_net, ControlBase, "control_net", settings)
    return mix_in(control_net.copy(), _SpedUpControl, settings, node_id)


class _SpedUpControl(SpedUp):
    _session: Session | None = None

    def copy(self) -> ControlBase:
        # The host's `copy` names its own class.
        return mix_in(super().copy(), _SpedUpControl, self.slipstream_settings, self.slipstream_node_id)  # type: ignore[misc]

    def pre_run(self, *args: Any, **kwargs: Any) -> Any:
        self._session = None  # The host skips `cleanup` after an error.
        return super().pre_run(*args, **kwargs)  # type: ignore[misc]

    def get_control(self, *args: Any, **kwargs: Any) -> Any:
        self._session = self._session or Session(self.slipstream_settings, self.slipstream_node_id)
        # Looked up now: a Control-LoRA builds a new module for each run.
        network = getattr(self, "control_model", None) or getattr(self, "t2i_model", None)
        with self._session.serving(network) if isinstance(network, nn.Module) else contextlib.nullcontext():
            return super().get_control(*args, **kwargs)  # type: ignore[misc]

    def cleanup(self) -> Any:
        session, self._session = self._session, None
        if session is not None:
            session.finish()
        return super().cleanup()  # type: ignore[misc]
