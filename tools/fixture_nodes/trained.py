"""Two small trained models that draw 32x32 pictures, such as "red circle on night". They work on pixels."""

from __future__ import annotations

import gzip
import zlib
from pathlib import Path
from typing import Any

import comfy.latent_formats
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.supported_models_base
import safetensors.torch
import torch

from .registry import fixture

_TEXT_WIDTH = 64
_CONFIGURATIONS: dict[str, dict[str, Any]] = {
    # SD1.5's outline at a tenth of its width.
    "unet": {
        **{"image_size": 32, "in_channels": 3, "out_channels": 3, "model_channels": 32, "channel_mult": [1, 2, 2]},
        **{"num_res_blocks": [2, 2, 2], "use_spatial_transformer": True, "legacy": False, "num_head_channels": 32},
        **{"transformer_depth": [0, 0, 1, 1, 1, 1], "transformer_depth_output": [0, 0, 0, 1, 1, 1, 1, 1, 1]},
        **{"transformer_depth_middle": 1, "context_dim": _TEXT_WIDTH},
    },
    "transformer": {
        **{"in_channels": 3, "out_channels": 3, "patch_size": 4, "hidden_size": 128, "num_heads": 4, "mlp_ratio": 3.0},
        **{"depth": 2, "depth_single_blocks": 7, "axes_dim": [4, 14, 14], "theta": 100, "txt_ids_dims": []},
        **{"vec_in_dim": _TEXT_WIDTH, "context_in_dim": _TEXT_WIDTH, "qkv_bias": True, "guidance_embed": False},
    },
}


class _Pixels(comfy.latent_formats.LatentFormat):
    latent_channels = 3
    spacial_downscale_ratio = 1


class _Configuration(comfy.supported_models_base.BASE):
    unet_extra_config: Any = {}  # noqa: RUF012
    latent_format = _Pixels


def weights_path(kind: str) -> Path:
    return Path(__file__).with_name("weights") / f"{kind}.safetensors.gz"


def untrained(kind: str) -> Any:
    configuration = _Configuration({**_CONFIGURATIONS[kind], "dtype": torch.float32})
    if kind == "unet":
        return comfy.model_base.BaseModel(configuration, comfy.model_base.ModelType.V_PREDICTION)
    configuration.sampling_settings = {"shift": 0.7}
    return comfy.model_base.Flux(configuration)


def embed(text: str) -> torch.Tensor:
    """Four tokens, each a fixed random vector for its word."""
    seeds = [zlib.crc32(word.encode()) for word in [*text.split(), *[""] * 4][:4]]
    return torch.stack([torch.randn(_TEXT_WIDTH, generator=torch.Generator().manual_seed(seed)) for seed in seeds])


@fixture("LoadTrained", "MODEL")
def _load(kind: str) -> Any:
    model = untrained(kind)
    model.diffusion_model.load_state_dict(safetensors.torch.load(gzip.decompress(weights_path(kind).read_bytes())))
    devices = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
    return comfy.model_patcher.ModelPatcher(model, *devices)


@fixture("TrainedText", "CONDITIONING")
def _text(text: str) -> Any:
    """One line for each picture of the batch."""
    tokens = torch.stack([embed(line) for line in text.split("\n")])
    return [[tokens, {"pooled_output": tokens.mean(1)}]]


@fixture("EmptyPixels", "LATENT")
def _empty(batch: int) -> Any:
    return {"samples": torch.zeros(batch, 3, 32, 32)}
