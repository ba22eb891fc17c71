"""Attaches to a ControlNet, Control-LoRA or T2I adapter.

The host offers no wrappers here, so our own copy gets its methods wrapped. Its class stays: other
packs test it exactly, and silently drop their masks and schedules for a class they don't know.
"""

from __future__ import annotations

import contextlib
from typing import Any

from comfy.controlnet import ControlBase
from torch import nn

from ..runtime.settings import Settings
from .session import Session, require

_ATTACHMENT = "slipstream_attachment"
_WRAPPED = ("copy", "copy_to", "pre_run", "get_control", "cleanup")


def speed_up(control_net: ControlBase, settings: Settings, node_id: str | None = None) -> ControlBase:
    require(control_net, ControlBase, "control_net", settings)
    return _attach(control_net.copy(), settings, node_id)


def _attach(control: ControlBase, settings: Settings, node_id: str | None) -> ControlBase:
    attachment = vars(control).get(_ATTACHMENT) or _Attachment(control)
    attachment.choice = settings, node_id
    return control


def _blank(cls: type, settings: Settings, node_id: str | None) -> ControlBase:
    return _attach(object.__new__(cls), settings, node_id)


class _Attachment:
    choice: tuple[Settings, str | None]

    def __init__(self, control: ControlBase) -> None:
        self._control = control
        self._session: Session | None = None
        self._inner = {name: getattr(control, name) for name in _WRAPPED}
        self._displaced = {name: vars(control)[name] for name in _WRAPPED if name in vars(control)}
        self._installed = {_ATTACHMENT: self, "__reduce_ex__": self._reduce}
        self._installed |= {name: getattr(self, name) for name in _WRAPPED}
        vars(control).update(self._installed)

    def copy(self, *args: Any, **kwargs: Any) -> ControlBase:
        return _attach(self._inner["copy"](*args, **kwargs), *self.choice)

    def copy_to(self, other: ControlBase) -> None:
        """Other packs convert a control to a class of their own this way."""
        self._inner["copy_to"](other)
        _attach(other, *self.choice)

    def pre_run(self, *args: Any, **kwargs: Any) -> Any:
        self._finish()  # The host skips `cleanup` after an error.
        return self._inner["pre_run"](*args, **kwargs)

    def get_control(self, *args: Any, **kwargs: Any) -> Any:
        self._session = self._session or Session(*self.choice, "controlnet")
        # Looked up now: a Control-LoRA builds a new module for each run.
        network = getattr(self._control, "control_model", None) or getattr(self._control, "t2i_model", None)
        with self._session.serving(network) if isinstance(network, nn.Module) else contextlib.nullcontext():
            return self._inner["get_control"](*args, **kwargs)

    def cleanup(self) -> Any:
        self._finish()
        return self._inner["cleanup"]()

    def _finish(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()

    def _reduce(self, protocol: int) -> Any:
        """Without it, `copy.copy` would give an object whose methods still act on this one."""
        state = {
            name: value for name, value in vars(self._control).items() if value is not self._installed.get(name, self)
        }
        return _blank, (type(self._control), *self.choice), self._displaced | state
