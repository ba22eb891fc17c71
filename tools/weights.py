"""Seeded random weights. They time like trained ones, and no layer is zero, so every mistake shows."""

from __future__ import annotations

import concurrent.futures
import os
import re
import zlib
from typing import TypeVar

import torch

M = TypeVar("M", bound=torch.nn.Module)
_FEEDS_RESIDUAL = re.compile(r"(out_layers\.3|to_out\.0|net\.2|proj_out|conv2|zero_convs.*|out_proj|fc2)\.weight$")
_NORM_SCALE = re.compile(r"(weight|scale|gamma)$")


def random_tensor(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode())))
    is_matrix = len(shape) > 1 and not name.endswith("gamma")
    if is_matrix:
        return noise.mul_(shape[1:].numel() ** -0.5 * (0.5 if _FEEDS_RESIDUAL.search(name) else 1))
    return noise * 0.05 + (1 if _NORM_SCALE.search(name) else 0)


def random_state(module: torch.nn.Module, seed: int, prefix: str = "") -> dict[str, torch.Tensor]:
    """The module may be on the meta device."""
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items() if tensor.is_floating_point()}
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:  # Flux takes minutes on one core.
        tensors = pool.map(lambda name: random_tensor(name, shapes[name], seed), shapes)
        return {prefix + name: tensor for name, tensor in zip(shapes, tensors, strict=True)}


def randomise(module: M, seed: int = 0) -> M:
    """Fills the parameters in place, and leaves the module ready for inference."""
    for name, parameter in module.named_parameters():
        parameter.data.copy_(random_tensor(name, parameter.shape, seed))
    return module.requires_grad_(False).eval()
