"""Patches that use the same extension points as popular packs."""

from __future__ import annotations

import copy
from typing import Any

import torch
from comfy.controlnet import ControlNet
from comfy.ldm.modules.attention import optimized_attention

from .registry import fixture


@fixture("ImagePromptPatch", "MODEL")
def _image_prompt(model: Any, weight: float, sigma_above: float = 0.0) -> Any:
    """As IP-Adapter: every cross-attention also attends to a few image tokens, within a range of sigmas."""
    tokens = torch.randn(2, 4, 1280, generator=torch.Generator().manual_seed(0))

    def attend(q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
        result = optimized_attention(q, k, v, options["n_heads"])
        if options["sigmas"][0].item() < sigma_above:
            return result
        keys, values = tokens[:, None, :, : q.shape[2]].expand(-1, len(q), -1, -1).to(q)
        return result + weight * optimized_attention(q, keys, values, options["n_heads"])

    patched = model.clone()
    for block in ("input", "middle", "output"):
        for number in range(12):
            patched.set_model_attn2_replace(attend, block, number)
    return patched


@fixture("AttentionOverride", "MODEL")
def _attention_override(model: Any, sharpness: float) -> Any:
    patched = model.clone()
    options = patched.model_options["transformer_options"]
    options["optimized_attention_override"] = lambda attend, q, *args, **kwargs: attend(q * sharpness, *args, **kwargs)
    return patched


@fixture("BlockReplacement", "MODEL")
def _block_replacement(model: Any, gain: float) -> Any:
    def replace(args: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
        result = extra["original_block"](args)
        return {**result, "img": result["img"] + gain * result["img"].roll(1, 2)}

    patched = model.clone()
    patched.set_model_patch_replace(replace, "dit", "double_block", 0)
    return patched


@fixture("FunctionWrapper", "MODEL")
def _function_wrapper(model: Any, gain: float) -> Any:
    patched = model.clone()
    patched.set_model_unet_function_wrapper(lambda apply, a: apply(a["input"] * gain, a["timestep"], **a["c"]))
    return patched


@fixture("ActivationShapePatch", "MODEL")
def _activation_shape(model: Any) -> Any:
    """Reads, between blocks, an option that a block has written."""
    patched = model.clone()
    patched.set_model_output_block_patch(
        lambda h, skip, options: (h * (1 + options["activations_shape"][2] / 50), skip)
    )
    return patched


@fixture("WeightsChangedMidRun", "MODEL")
def _weights_changed_mid_run(model: Any, gain: float, after_step: int = 0) -> Any:
    """Scales weights in place for the later steps, and tells nobody. `gain` is a power of two, to undo exactly."""

    def wrapper(apply: Any, call: dict[str, Any]) -> Any:
        is_late = call["timestep"][0] < call["c"]["transformer_options"]["sample_sigmas"][after_step]
        named = model.model.diffusion_model.named_parameters()
        weights = [weight for name, weight in named if is_late and name.endswith(("layers.3.weight", "to_v.weight"))]
        for weight in weights:
            weight.data.mul_(gain)
        try:
            return apply(call["input"], call["timestep"], **call["c"])
        finally:
            for weight in weights:
                weight.data.div_(gain)

    patched = model.clone()
    patched.set_model_unet_function_wrapper(wrapper)
    return patched


class _HalvedControlNet(ControlNet):
    def control_merge(self, control: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return super().control_merge({key: [x / 2 for x in xs] for key, xs in control.items()}, *args, **kwargs)


@fixture("HalveControl", "CONDITIONING")
def _halve_control(conditioning: Any, route: str) -> Any:
    """As packs with their own ControlNet class, which convert only the classes that they know exactly."""
    text, extras = conditioning[0]
    control = extras["control"]
    if route == "copy":
        control = copy.copy(control)
        control.strength /= 2
    elif type(control) is ControlNet:
        control = _HalvedControlNet(control.control_model, load_device=control.load_device)
        extras["control"].copy_to(control)
    return [[text, {**extras, "control": control}]]


@fixture("CopiedInput", "MODEL")
def _copied_input(model: Any) -> Any:
    """EasyCache adds to its input in place, which in a float32 flow model is the sampler's own latent."""
    patched = model.clone()
    patched.add_wrapper("diffusion_model", lambda run, x, *args, **kwargs: run(x.clone(), *args, **kwargs))
    return patched


@fixture("DeepShortcut", "MODEL")
def _deep_shortcut(model: Any) -> Any:
    """Carries a deep block's result past the blocks after it."""
    kept: dict[str, Any] = {}

    def patch(h: Any, skip: Any, options: dict[str, Any]) -> Any:
        mean = kept.setdefault("mean", h.abs().mean())
        if options["block"][1] < len(model.model.diffusion_model.output_blocks) - 1:
            return h, skip
        return h, skip * kept.pop("mean").clamp(max=1) + mean

    patched = model.clone()
    patched.set_model_output_block_patch(patch)
    return patched


@fixture("FailingPatch", "MODEL")
def _failing_patch(model: Any, message: str) -> Any:
    def fail(*args: Any) -> None:
        raise ValueError(message)

    patched = model.clone()
    patched.set_model_attn1_patch(fail)
    return patched
