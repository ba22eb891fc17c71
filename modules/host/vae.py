"""Attaches to a VAE. The host offers no wrappers here, so our own copy gets a subclass."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

from comfy.sd import VAE

from ..runtime.settings import Settings
from .model import watch_unloading
from .session import Session, require

_SERVED = ("decode", "decode_tiled", "encode", "encode_tiled")


def speed_up(vae: VAE, settings: Settings, node_id: str | None = None) -> VAE:
    require(vae, VAE, "vae", settings)
    if vae.first_stage_model is None:  # A checkpoint without a VAE. The host explains that on use.
        return vae
    twin = copy.copy(vae)
    twin.patcher = vae.patcher.clone()
    watch_unloading(twin.patcher)
    if not hasattr(twin, "slipstream_choice"):
        twin.__class__ = _sped_up(twin.__class__)
    twin.slipstream_choice = settings, node_id
    return twin


@functools.cache
def _sped_up(base: type) -> type:
    return type(base.__name__, (base,), {name: _served(base, name) for name in _SERVED})


def _served(base: type, name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        settings, node_id = self.slipstream_choice
        with contextlib.closing(Session(settings, node_id, "vae")) as session, session.serving(self.first_stage_model):
            return getattr(base, name)(self, *args, **kwargs)

    return method
