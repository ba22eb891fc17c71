"""Model files with seeded random weights, which ComfyUI's stock loaders accept.

Each function makes its file once, and returns the name that a loader takes.
"""

from __future__ import annotations

import hashlib
import importlib
import os
from collections.abc import Callable
from pathlib import Path

import safetensors
import safetensors.torch
import torch

from . import networks, paths
from .imports import import_host
from .weights import random_state, random_tensor

State = dict[str, torch.Tensor]
_PREFIX = "model.diffusion_model."
_RECIPE = b"".join(Path(__file__).with_name(name).read_bytes() for name in ("models.py", "networks.py", "weights.py"))
FOLDER = paths.WORK / f"models-{hashlib.sha256(_RECIPE).hexdigest()[:8]}"


def checkpoint(network: str, seed: int = 0, variant: str = "bare") -> str:
    """Variants: "bare" is the diffusion model alone; "with-vae" adds SD's VAE, and "whole" SD1.5's text
    encoder too; "fp8" and "scaled-fp8" are 8-bit; a "hot" UNet's values come near float16's limit."""

    def make() -> State:
        state = random_state(networks.diffusion_model(network), seed, _PREFIX)
        if variant in ("whole", "with-vae"):
            state |= random_state(networks.vae(), seed, "first_stage_model.")
        if variant == "whole":
            state |= random_state(networks.text_encoder(), seed, "cond_stage_model.transformer.")
        if variant == "hot":
            state[_PREFIX + "input_blocks.0.0.weight"] *= 3000
        if variant == "scaled-fp8":
            for name in [name for name, tensor in state.items() if tensor.ndim == 2]:
                scale = state[name].abs().max() / 400
                state[name] = (state[name] / scale).to(torch.float8_e4m3fn)
                state[name.removesuffix("weight") + "scale_weight"] = scale
            state[_PREFIX + "scaled_fp8"] = torch.empty(0, dtype=torch.float8_e4m3fn)
        return {name: tensor.to(torch.float8_e4m3fn) for name, tensor in state.items()} if variant == "fp8" else state

    return _file("checkpoints", f"{network}-{variant}-{seed}", make)


def diffusion_model(network: str) -> str:
    return _file("diffusion_models", network, lambda: random_state(networks.diffusion_model(network), 0))


def vae(family: str = "sd15", seed: int = 0) -> str:
    return _file("vae", f"vae-{family}-{seed}", lambda: random_state(networks.vae(family), seed))


def lora(checkpoint_name: str | Path, kind: str = "lora", rank: int = 4, seed: int = 0) -> str:
    """Touches every linear and convolution. Kinds: lora, dora, loha, lokr, and "attention" for attention only."""

    def make() -> State:
        state = {}
        for name, shape in _shapes(checkpoint_name).items():
            if name.endswith(".weight") and len(shape) in (2, 4) and (kind != "attention" or "attn" in name):
                layer = "diffusion_model." + name.removesuffix(".weight")
                for part, part_shape in _adapter_shapes(kind, shape, rank).items():
                    tensor = random_tensor(f"{layer}.{part}", torch.Size(part_shape), seed)
                    state[f"{layer}.{part}"] = tensor.abs() * 0.1 + 0.8 if part == "dora_scale" else tensor * 0.5
        return state

    return _file("loras", f"{Path(checkpoint_name).stem}-{kind}-{rank}-{seed}", make)


def control_net(checkpoint_name: str | Path, seed: int = 0) -> str:
    return _file(
        "controlnet", f"{Path(checkpoint_name).stem}-control-{seed}", lambda: _control_state(checkpoint_name, seed)
    )


def control_lora(checkpoint_name: str, seed: int = 0) -> str:
    def make() -> State:
        state = {"lora_controlnet": torch.empty(0)}
        for name, tensor in _control_state(checkpoint_name, seed).items():
            if tensor.ndim > 1 and name.startswith(("input_blocks", "middle_block.")):
                layer = name.removesuffix("weight")
                for part, shape in (("up", (len(tensor), 4)), ("down", (4, tensor[0].numel()))):
                    state[layer + part] = random_tensor(layer + part, torch.Size(shape), seed) * 0.5
            else:
                state[name] = tensor
        return state

    return _file("controlnet", f"{Path(checkpoint_name).stem}-control-lora-{seed}", make)


def t2i_adapter(seed: int = 0) -> str:
    sizes = {"cin": 192, "channels": [320, 640, 1280, 1280], "nums_rb": 2, "ksize": 1, "sk": True, "use_conv": False}
    adapter = "comfy.t2i_adapter.adapter.Adapter"
    return _file("controlnet", f"t2i-{seed}", lambda: random_state(networks.build(adapter, **sizes, xl=False), seed))


def _control_state(checkpoint_name: str | Path, seed: int) -> State:
    weights = {name: torch.empty(shape, device="meta") for name, shape in _shapes(checkpoint_name).items()}
    if "input_blocks.0.0.weight" not in weights:
        raise ValueError(f"{checkpoint_name} holds no UNet, so no ControlNet can be made for it.")
    detected = importlib.import_module("comfy.model_detection").model_config_from_unet(weights, "", True)
    configuration = {**detected.unet_config, "hint_channels": 3, "dtype": torch.float32}
    state = random_state(networks.build("comfy.cldm.cldm.ControlNet", **configuration), seed + 100)
    # Each SiLU halves the signal, so without this the hint would fade out.
    return {name: tensor * 1.7 if name.startswith("input_hint_block") else tensor for name, tensor in state.items()}


def _adapter_shapes(kind: str, shape: list[int], rank: int) -> dict[str, list[int]]:
    rows, columns, *kernel = shape
    if kind == "loha":
        halves = {"a": [rows, rank], "b": [rank, torch.Size(shape[1:]).numel()]}
        return {f"hada_w{index}_{half}": size for index in (1, 2) for half, size in halves.items()}
    if kind == "lokr":
        return {"lokr_w1": [2, 2], "lokr_w2": [rows // 2, columns // 2, *kernel]}
    ones = [1] * len(kernel)
    shapes = {"lora_up.weight": [rows, rank, *ones], "lora_down.weight": [rank, columns, *kernel]}
    return shapes | ({"dora_scale": [rows, 1, *ones]} if kind == "dora" else {})


def _shapes(checkpoint_name: str | Path) -> dict[str, list[int]]:
    with safetensors.safe_open(FOLDER / "checkpoints" / checkpoint_name, "pt") as file:
        names = [name for name in file.keys() if name.startswith(_PREFIX)]  # noqa: SIM118
        return {name.removeprefix(_PREFIX): file.get_slice(name).get_shape() for name in names}


def _file(kind: str, stem: str, make: Callable[[], State]) -> str:
    path = FOLDER / kind / f"{stem}.safetensors"
    if not path.exists():
        import_host()
        path.parent.mkdir(parents=True, exist_ok=True)
        # In half precision, as people keep them.
        state = {name: x.half() if x.dtype == torch.float32 and x.ndim else x for name, x in make().items()}
        partial = path.with_suffix(f".{os.getpid()}")
        safetensors.torch.save_file(state, partial)
        partial.replace(path)
    return path.name
