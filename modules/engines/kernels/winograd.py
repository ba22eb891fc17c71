"""Winograd's F(4x4, 3x3): a 3x3 convolution in a quarter of the multiplications.

Each 6x6 patch and each filter are evaluated at the points 0, 1, -1, 1/2, -2 and infinity, multiplied
there, and interpolated back to a 4x4 tile. These points lose about half as much precision as 0, ±1, ±2.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from . import memory
from .onednn import SCRATCH_ELEMENTS, pack, product
from .strips import strips

_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)
_TILE, _PATCH = 4, 6
_MIN_CHANNELS = 128
_MIN_TILES = 128


def pays(image: Tensor, weight: Tensor) -> bool:
    """The transformed weight is four times as large, so it needs many tiles to earn its memory."""
    batch, height, width, channels = image.shape
    tiles = batch * height * width / _TILE**2
    return min(channels, len(weight)) >= _MIN_CHANNELS and tiles >= len(weight) / 10


def transform(weight: Tensor) -> list[Tensor]:
    taps = weight.reshape(-1, 9).t().contiguous()
    return [pack((row @ taps).view(weight.shape[:2])) for row in _matrices()[1]]


def convolve(image: Tensor, transformed: list[Tensor], bias: Tensor | None) -> Tensor:
    """`image` and the result are [batch, height, width, channels]; padding and stride are 1."""
    batch, height, width, channels = image.shape
    outputs = len(transformed[0])
    tile_rows, tile_columns = math.ceil(height / _TILE), math.ceil(width / _TILE)
    result = memory.empty((batch, tile_rows, _TILE, tile_columns, _TILE, outputs), image)
    offset = image.new_zeros(outputs) if bias is None else bias
    tiles = max(_MIN_TILES, SCRATCH_ELEMENTS // (_PATCH**2 * max(channels, outputs)))
    for images, rows in strips(batch, tile_rows, tile_columns, tiles):
        top, bottom = rows.start * _TILE - 1, rows.stop * _TILE + 1
        margins = (0, 0, 1, tile_columns * _TILE + 1 - width, max(0, -top), max(0, bottom - height))
        strip = functional.pad(image[images, max(0, top) : bottom], margins)
        patches = strip.unfold(1, _PATCH, _TILE).unfold(2, _PATCH, _TILE).permute(4, 5, 0, 1, 2, 3)
        _convolve_patches(patches, transformed, offset, result[images, rows])
    return result.view(batch, tile_rows * _TILE, tile_columns * _TILE, outputs)[:, :height, :width].contiguous()


def _convolve_patches(patches: Tensor, transformed: list[Tensor], offset: Tensor, target: Tensor) -> None:
    """Holds one fresh block at a time: with more, glibc gives them back and faults them in again."""
    evaluate, _, interpolate = _matrices()
    *tiles, channels = patches.shape[2:]
    gathered = memory.scratch(patches.shape).copy_(patches)
    values = product(evaluate, gathered.view(_PATCH**2, -1).t()).view(_PATCH**2, -1, channels)
    products = memory.scratch((_PATCH**2, math.prod(tiles), len(offset)))
    for point, matrix in enumerate(transformed):
        products[point] = product(values[point], matrix)
    del values
    pixels = product(interpolate, products.view(_PATCH**2, -1).t()).view(_TILE, _TILE, *tiles, len(offset))
    torch.add(pixels.permute(2, 3, 0, 4, 1, 5), offset, out=target)


@functools.cache
def _matrices() -> tuple[Tensor, Tensor, Tensor]:
    """The patch, filter and tile transforms, each for both axes at once."""

    def vandermonde(degree: int) -> Tensor:
        finite = [[point**power for power in range(degree)] for point in _POINTS]
        return torch.tensor([*finite, [0.0] * (degree - 1) + [1.0]], dtype=torch.float64, device="cpu")

    single = (torch.linalg.inv(vandermonde(_PATCH)).t(), vandermonde(3), vandermonde(_TILE).t())
    patch, taps, tile = (torch.kron(matrix.contiguous(), matrix.contiguous()).float() for matrix in single)
    return patch, taps, tile
