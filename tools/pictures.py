"""Procedurally drawn pictures with their captions: what the small trained models learn."""

from __future__ import annotations

import math
import random
from collections.abc import Callable

import torch
from torch import Tensor

SIZE = 32
_COLOURS = {"red": (0.9, 0.15, 0.1), "yellow": (1.0, 0.85, 0.1), "white": (0.95, 0.95, 0.95), "pink": (0.95, 0.4, 0.8)}
# Each is a gradient from its first colour at the top to its second.
_BACKGROUNDS = {
    "night": ((0.02, 0.02, 0.15), (0.2, 0.1, 0.4)),
    "meadow": ((0.4, 0.7, 0.95), (0.1, 0.5, 0.15)),
    "sea": ((0.1, 0.6, 0.7), (0.0, 0.15, 0.45)),
}
# Below 1 inside the shape.
_SHAPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "circle": lambda x, y: torch.hypot(x, y),
    "ring": lambda x, y: (torch.hypot(x, y) - 0.78).abs() + 0.78,
    "square": lambda x, y: torch.maximum(x.abs(), y.abs()) * 1.15,
    "triangle": lambda x, y: torch.maximum(y, x.abs() * 0.87 - y * 0.5) + 0.4,
}


def caption(chance: random.Random) -> str:
    return "{} {} on {}".format(*(chance.choice(list(table)) for table in (_COLOURS, _SHAPES, _BACKGROUNDS)))


def draw(text: str, chance: random.Random) -> Tensor:
    """[3, SIZE, SIZE] in -1..1. Place, size, tilt and shade are left to chance, so that seeds differ."""
    colour, shape, _, background = text.split()
    radius, tilt = chance.uniform(7, 11), chance.uniform(-0.3, 0.3)
    axis = torch.arange(SIZE) + 0.5
    x, y = ((line - chance.uniform(radius, SIZE - radius)) / radius for line in (axis[None], axis[:, None]))
    distance = _SHAPES[shape](x * math.cos(tilt) + y * math.sin(tilt), y * math.cos(tilt) - x * math.sin(tilt))
    inside = ((1 - distance) * radius * 0.7 + 0.5).clamp(0, 1)
    top, bottom = torch.tensor(_BACKGROUNDS[background])[:, :, None, None]
    front = torch.tensor(_COLOURS[colour])[:, None, None] * (chance.uniform(0.85, 1) - 0.1 * (y + 1))
    return torch.lerp(torch.lerp(top, bottom, axis[:, None] / SIZE), front, inside) * 2 - 1
