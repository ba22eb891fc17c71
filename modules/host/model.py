"""Attaches to a diffusion model, through wrappers on a clone of its patcher."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP, WrappersMP

from ..runtime.settings import Settings
from . import compare
from .attention import with_routed_attention
from .session import Session, release_on_unload, require
from .step_cache.cache import StepCache

KEY = "slipstream"
_TORCH_COMPILE_KEY = "torch.compile"
# The step cache holds about six hidden states. That is under half of what ComfyUI reserves for a wide video model.
_WITH_STEP_CACHE = 1.5


def speed_up(model: ModelPatcher, settings: Settings, node_id: str | None = None) -> ModelPatcher:
    require(model, ModelPatcher, "model", settings)
    wrappers = _Wrappers(settings, node_id)
    clone = model.clone()
    # Of two Slipstream nodes in a chain, the later one decides.
    for kind, wrapper in (
        (WrappersMP.OUTER_SAMPLE, wrappers.sample),
        (WrappersMP.PREPARE_SAMPLING, wrappers.prepare),
        (WrappersMP.APPLY_MODEL, wrappers.apply_model),
    ):
        clone.remove_wrappers_with_key(kind, KEY)
        clone.add_wrapper_with_key(kind, KEY, wrapper)
    watch_unloading(clone)
    return clone


def watch_unloading(patcher: ModelPatcher) -> None:
    patcher.remove_callbacks_with_key(CallbacksMP.ON_DETACH, KEY)
    patcher.add_callback_with_key(CallbacksMP.ON_DETACH, KEY, release_on_unload)


class _Sampling:
    """One run. Nothing of it is left for the next."""

    def __init__(self, settings: Settings, node_id: str | None, guider: Any) -> None:
        self.session = Session(settings, node_id)
        self.cache = None if settings.step_cache == "off" else StepCache(settings, guider, self.session.note)
        self.step_start: float | None = None

    def end_step(self) -> None:
        start, self.step_start = self.step_start, time.perf_counter()
        self.session.summary.step_seconds.append(self.step_start - (start or self.step_start))
        self.session.summary.skipped_steps = self.cache.skipped_steps if self.cache else 0


class _Wrappers:
    def __init__(self, settings: Settings, node_id: str | None) -> None:
        self._settings = settings
        self._node_id = node_id
        self._sampling: _Sampling | None = None

    def sample(self, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if compare.stands_aside():
            return executor(*args, **kwargs)
        sampling = _Sampling(self._settings, self._node_id, executor.class_obj)
        # These options are this run's own copy.
        wrappers = executor.class_obj.model_options["transformer_options"]["wrappers"]
        if wrappers.get(WrappersMP.APPLY_MODEL, {}).pop(_TORCH_COMPILE_KEY, None):
            sampling.session.note("TorchCompileModel is skipped, since a model can be compiled only once")

        def run(
            noise: Any, latent_image: Any, sampler: Any, sigmas: Any, denoise_mask: Any = None, callback: Any = None,
            *rest: Any, **more: Any,
        ) -> Any:  # fmt: skip
            def after_step(*step: Any, **named: Any) -> Any:
                sampling.end_step()
                return callback(*step, **named) if callback else None

            return executor(noise, latent_image, sampler, sigmas, denoise_mask, after_step, *rest, **more)

        outer, self._sampling = self._sampling, sampling
        try:
            return run(*args, **kwargs)
        finally:
            self._sampling, sampling.cache = outer, None
            sampling.session.close()

    def prepare(self, executor: Any, /, model: Any, noise_shape: Any, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI uses this shape only to work out how much memory to keep free."""
        if self._sampling is not None and self._sampling.cache is not None:
            noise_shape = [*noise_shape[:-1], math.ceil(noise_shape[-1] * _WITH_STEP_CACHE)]
        return executor(model, noise_shape, *args, **kwargs)

    def apply_model(
        self, executor: Any, /, x: Any, t: Any, c_concat: Any = None, c_crossattn: Any = None, control: Any = None,
        transformer_options: Any = None, **more: Any,
    ) -> Any:  # fmt: skip
        options, network, sampling = transformer_options or {}, executor.class_obj.diffusion_model, self._sampling
        if compare.stands_aside():
            return executor(x, t, c_concat, c_crossattn, control, options, **more)

        def apply(control: Any) -> Any:
            return executor(x, t, c_concat, c_crossattn, control, with_routed_attention(options), **more)

        if sampling is None:  # Some packs call the model outside a sampler.
            with contextlib.closing(Session(self._settings, None)) as session, session.serving(network):
                return apply(control)
        sampling.step_start = sampling.step_start or time.perf_counter()
        with sampling.session.serving(network):
            return sampling.cache.call(network, apply, x, t, control, options) if sampling.cache else apply(control)
