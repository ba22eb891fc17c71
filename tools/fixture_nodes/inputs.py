"""Seeded stand-ins for text encoders and image files."""

from __future__ import annotations

import types
from typing import Any

import torch

from .registry import fixture


def _noise(seed: int, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@fixture("SeededText", "CONDITIONING")
def _text(seed: int, length: int = 77, width: int = 768, pooled: int = 768) -> Any:
    return [[_noise(seed, 1, length, width), {"pooled_output": _noise(seed + 1, 1, pooled)}]]


@fixture("SeededClipVision", "CLIP_VISION")
def _clip_vision(seed: int) -> Any:
    return types.SimpleNamespace(encode_image=lambda image: types.SimpleNamespace(image_embeds=_noise(seed, 1, 1024)))


@fixture("SeededImage", "IMAGE")
def _image(seed: int, width: int = 128, height: int = 128) -> Any:
    return (_noise(seed, 1, height, width, 3) > 0).float()


@fixture("SeededLatent", "LATENT")
def _latent(seed: int, shape: str) -> Any:
    return {"samples": _noise(seed, *map(int, shape.split()))}


@fixture("ImageAsLatent", "LATENT")
def _image_as_latent(image: Any) -> Any:
    """So that SaveLatent keeps an image's floats."""
    return {"samples": image}


@fixture("Again", "*")
def _again(value: Any, nonce: str) -> Any:
    """A new nonce makes ComfyUI run what follows, where it would reuse the last result."""
    return value
