"""Attaches to a VAE."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from comfy.sd import VAE

from ..runtime.settings import Settings
from .mixins import SpedUp, mix_in
from .model import watch_unloading
from .session import Session, require


def speed_up_vae(vae: VAE, settings: Settings, node_id: str | None = None) -> VAE:
    require(vae, VAE, "vae", settings)
    if vae.first_stage_model is None:  # A checkpoint without a VAE. The host explains that on use.
        return vae
    twin = copy.copy(vae)
    twin.patcher = vae.patcher.clone()
    watch_unloading(twin.patcher)
    return mix_in(twin, _SpedUpVAE, settings, node_id)


def _served(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        session = Session(self.slipstream_settings, self.slipstream_node_id)
        try:
            with session.serving(self.first_stage_model):
                return getattr(super(_SpedUpVAE, self), name)(*args, **kwargs)
        finally:
            session.finish()

    return method


class _SpedUpVAE(SpedUp):
    decode = _served("decode")
    decode_tiled = _served("decode_tiled")
    encode = _served("encode")
    encode_tiled = _served("encode_tiled")
