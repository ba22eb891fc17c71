"""The way in for the nodes. It checks what we rely on in ComfyUI, so that a changed one gives stock's result."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from typing import Any

from ..runtime import status
from ..runtime.run import Fallback
from ..runtime.settings import Settings, is_strict
from . import activity

# Each name, with the parameters that it must begin with.
_RELIED_ON = {
    "comfy.controlnet:ControlBase.cleanup": "self",
    "comfy.controlnet:ControlBase.copy_to": "self",
    "comfy.controlnet:ControlBase.pre_run": "self",
    "comfy.controlnet:ControlNet.copy": "self",
    "comfy.controlnet:ControlNet.get_control": "self",
    "comfy.ldm.modules.attention:BasicTransformerBlock": "",
    "comfy.ldm.modules.attention:SpatialTransformer": "",
    "comfy.ldm.modules.attention:attention_pytorch": "q k v heads mask",
    "comfy.ldm.modules.attention:wrap_attn": "",
    "comfy.ldm.modules.diffusionmodules.model:normal_attention": "q k v",
    "comfy.ldm.modules.diffusionmodules.model:pytorch_attention": "q k v",
    "comfy.ldm.modules.diffusionmodules.model:xformers_attention": "q k v",
    "comfy.model_base:BaseModel._apply_model": "self x t c_concat c_crossattn control transformer_options",
    "comfy.model_management:get_free_memory": "dev",
    "comfy.model_management:minimum_inference_memory": "",
    "comfy.model_management:throw_exception_if_processing_interrupted": "",
    "comfy.model_patcher:ModelPatcher.add_callback_with_key": "self call_type key callback",
    "comfy.model_patcher:ModelPatcher.add_wrapper_with_key": "self wrapper_type key wrapper",
    "comfy.model_patcher:ModelPatcher.remove_callbacks_with_key": "self call_type key",
    "comfy.model_patcher:ModelPatcher.remove_wrappers_with_key": "self wrapper_type key",
    "comfy.ops:CastWeightBiasOp.comfy_cast_weights": "",
    "comfy.ops:CastWeightBiasOp.weight_function": "",
    "comfy.ops:cast_bias_weight": "s input dtype device bias_dtype offloadable",
    "comfy.ops:uncast_bias_weight": "s weight bias offload_stream",
    "comfy.patcher_extension:CallbacksMP.ON_DETACH": "",
    "comfy.patcher_extension:WrappersMP.APPLY_MODEL": "",
    "comfy.patcher_extension:WrappersMP.DIFFUSION_MODEL": "",
    "comfy.patcher_extension:WrappersMP.OUTER_SAMPLE": "",
    "comfy.patcher_extension:WrappersMP.PREPARE_SAMPLING": "",
    "comfy.sampler_helpers:prepare_sampling": "model noise_shape",
    "comfy.samplers:CFGGuider.outer_sample": "self noise latent_image sampler sigmas denoise_mask callback",
    "comfy.sd:VAE.decode_tiled": "self",
    "comfy.sd:VAE.encode_tiled": "self",
    "folder_paths:get_system_user_directory": "",
}
_PARTS = ("model", "controlnet", "vae")


def speed_up(part: str, value: Any, settings: Settings, node_id: str | None) -> Any:
    """`part` names one of the modules beside this one."""
    message = mismatch()
    if message is None:
        return importlib.import_module(f".{part}", __package__).speed_up(value, settings, node_id)
    if is_strict():
        raise Fallback(message)
    activity.show(node_id, part, activity.Notice([message]))
    return value


@functools.cache
def mismatch() -> str | None:
    try:
        for name, parameters in _RELIED_ON.items():
            _require(name, parameters.split())
        for part in _PARTS:
            importlib.import_module(f".{part}", __package__)
    except (ImportError, AttributeError, TypeError) as error:
        message = f"This ComfyUI is not as Slipstream expects ({error}), so all runs as stock. Update Slipstream."
        status.record("fallbacks", "ComfyUI", message)
        return message
    return None


def _require(name: str, parameters: list[str]) -> None:
    found = pkgutil.resolve_name(name)
    if not parameters:
        return
    signature = inspect.signature(found).parameters
    is_wrapped = any(each.kind is each.VAR_POSITIONAL for each in signature.values())  # By another pack.
    if not is_wrapped and list(signature)[: len(parameters)] != parameters:
        raise TypeError(f"{name.replace(':', '.')} takes other arguments")
