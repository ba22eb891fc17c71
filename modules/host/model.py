"""Attaches to a diffusion model, through wrappers on a clone of its patcher."""

from __future__ import annotations

from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP, WrappersMP

from ..runtime.settings import Settings
from .attention import with_routed_attention
from .session import Session, release_on_unload, require

KEY = "slipstream"
_OPTIONS_POSITION = 5  # Of `transformer_options` in `apply_model`.
_TORCH_COMPILE_KEY = "torch.compile"


def speed_up_model(model: ModelPatcher, settings: Settings, node_id: str | None = None) -> ModelPatcher:
    require(model, ModelPatcher, "model", settings)
    wrappers = _Wrappers(settings, node_id)
    clone = model.clone()
    # Of two Slipstream nodes in a chain, the later one decides.
    for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, wrappers.sample), (WrappersMP.APPLY_MODEL, wrappers.apply_model)):
        clone.remove_wrappers_with_key(kind, KEY)
        clone.add_wrapper_with_key(kind, KEY, wrapper)
    watch_unloading(clone)
    return clone


def watch_unloading(patcher: ModelPatcher) -> None:
    patcher.remove_callbacks_with_key(CallbacksMP.ON_DETACH, KEY)
    patcher.add_callback_with_key(CallbacksMP.ON_DETACH, KEY, release_on_unload)


class _Wrappers:
    def __init__(self, settings: Settings, node_id: str | None) -> None:
        self._settings = settings
        self._node_id = node_id
        self._session: Session | None = None

    def sample(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        session = Session(self._settings, self._node_id)
        # These options are this run's own copy.
        wrappers = executor.class_obj.model_options["transformer_options"]["wrappers"]
        if wrappers.get(WrappersMP.APPLY_MODEL, {}).pop(_TORCH_COMPILE_KEY, None):
            session.note("TorchCompileModel", "TorchCompileModel is skipped, since a model can be compiled only once")
        outer, self._session = self._session, session
        try:
            return executor(*args, **kwargs)
        finally:
            self._session = outer
            session.finish()

    def apply_model(self, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Some packs call the model outside a sampler.
        session = self._session or Session(self._settings, self._node_id)
        if len(args) > _OPTIONS_POSITION:
            args = (
                *args[:_OPTIONS_POSITION],
                with_routed_attention(args[_OPTIONS_POSITION]),
                *args[_OPTIONS_POSITION + 1 :],
            )
        with session.serving(executor.class_obj.diffusion_model):
            return executor(*args, **kwargs)
