"""Cuts a batch of images into pieces whose scratch memory stays in cache."""

from __future__ import annotations

import math
from collections.abc import Iterator


def strips(batch: int, height: int, width: int, target_cells: int) -> Iterator[tuple[slice, slice]]:
    """Yields (images, rows): several whole images, or even strips of one, of about `target_cells` each."""
    if height * width <= target_cells:
        group = target_cells // (height * width)
        for first in range(0, batch, group):
            yield slice(first, min(first + group, batch)), slice(0, height)
        return
    rows = math.ceil(height / round(height * width / target_cells))
    for image in range(batch):
        for first in range(0, height, rows):
            yield slice(image, image + 1), slice(first, min(first + rows, height))
