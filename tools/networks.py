"""The networks behind the generated model files, from ComfyUI's own classes. Needs `import_host()`."""

from __future__ import annotations

import importlib
from typing import Any

import torch

_UNET = "comfy.ldm.modules.diffusionmodules.openaimodel.UNetModel"
_SD15 = {"context_dim": 768, "num_heads": 8}
_SDXL = {
    **{"context_dim": 2048, "num_head_channels": 64, "use_linear_in_transformer": True},
    **{"num_classes": "sequential", "adm_in_channels": 2816},
}
_SVD = {
    **{"context_dim": 1024, "num_head_channels": 64, "use_linear_in_transformer": True, "in_channels": 8},
    **{"num_classes": "sequential", "adm_in_channels": 768, "merge_strategy": "learned_with_images"},
    **{"use_temporal_resblock": True, "use_temporal_attention": True, "video_kernel_size": [3, 1, 1]},
    **{"extra_ff_mix_layer": True, "use_spatial_context": True},
}
_FLUX = {
    **{"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "mlp_ratio": 4.0, "axes_dim": [16, 56, 56]},
    **{"theta": 10000, "patch_size": 2, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []},
}


def _unet(
    family: dict[str, Any], widths: list[int], depths: list[int], blocks: int, middle: int
) -> tuple[str, dict[str, Any]]:
    return _UNET, {
        **{"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 320, "channel_mult": widths},
        **{"num_res_blocks": [blocks] * len(widths), "use_spatial_transformer": True, "legacy": False},
        "transformer_depth": [depth for depth in depths for _ in range(blocks)],
        "transformer_depth_output": [depth for depth in depths for _ in range(blocks + 1)],
        "transformer_depth_middle": middle,
        **family,
    }


def _flux(width: int, double: int, single: int) -> tuple[str, dict[str, Any]]:
    sizes = {"hidden_size": width, "num_heads": width // 128, "depth": double, "depth_single_blocks": single}
    return "comfy.ldm.flux.model.Flux", {**_FLUX, **sizes, "context_in_dim": 4096}


def _wan(width: int, feed_forward: int, layers: int) -> tuple[str, dict[str, Any]]:
    sizes = {"dim": width, "ffn_dim": feed_forward, "num_heads": width // 128, "num_layers": layers}
    return "comfy.ldm.wan.model.WanModel", sizes


NETWORKS = {
    "sd15-small": _unet(_SD15, [1, 1], [1, 1], blocks=1, middle=1),
    "sd15-wide": _unet(_SD15, [1, 2], [1, 0], blocks=1, middle=-1),  # FreeU needs a 640-wide level.
    "sd15": _unet(_SD15, [1, 2, 4, 4], [1, 1, 1, 0], blocks=2, middle=1),
    "sdxl-small": _unet(_SDXL, [1, 1, 1], [0, 1, 2], blocks=2, middle=2),
    "sdxl": _unet(_SDXL, [1, 2, 4], [0, 2, 10], blocks=2, middle=10),
    "svd-small": _unet(_SVD, [1, 1, 1, 1], [1, 1, 1, 0], blocks=2, middle=1),
    "flux-small": _flux(128, 2, 2),
    "flux-blocks": _flux(3072, 1, 2),
    "flux": _flux(3072, 19, 38),
    "wan-small": _wan(128, 512, 2),
    "wan-blocks": _wan(1536, 8960, 3),
    "wan": _wan(1536, 8960, 30),
}


def build(class_path: str, **configuration: Any) -> torch.nn.Module:
    """On the meta device: only names and shapes."""
    module_name, _, class_name = class_path.rpartition(".")
    with torch.device("meta"):
        return getattr(importlib.import_module(module_name), class_name)(**configuration)


def diffusion_model(name: str) -> torch.nn.Module:
    class_path, configuration = NETWORKS[name]
    operations = importlib.import_module("comfy.ops").disable_weight_init
    return build(class_path, **configuration, operations=operations, dtype=torch.float32)


def vae(family: str = "sd15") -> torch.nn.Module:
    if family == "wan":
        return build("comfy.ldm.wan.vae.WanVAE", dim=16, z_dim=16, temperal_downsample=[False, True, True])
    channels = {"sd15": 4, "flux": 16}[family]
    sizes = {
        "z_channels": channels,
        "resolution": 256,
        "in_channels": 3,
        "out_ch": 3,
        "ch": 128,
        "ch_mult": [1, 2, 4, 4],
    }
    layers = {"double_z": True, "num_res_blocks": 2, "attn_resolutions": [], "dropout": 0.0}
    return build("comfy.ldm.models.autoencoder.AutoencoderKL", ddconfig=sizes | layers, embed_dim=channels)


def text_encoder() -> torch.nn.Module:
    return build("comfy.sd1_clip.SDClipModel", device="meta", dtype=torch.float32).get_submodule("transformer")
