"""The table's entries for `comfy_kitchen`, the host's library of rotary embeddings and modulated norms."""

from __future__ import annotations

import functools
import operator
from typing import Any

import oneflow as flow

from . import layers
from .layers import combine, narrow, reshape, take
from .table import lower


def _rotate(x: Any, matrices: Any, split_half: bool) -> Any:
    """Multiplies each pair of channels by its 2x2 matrix. A pair is two neighbours, or one from each half."""
    axis, pairs = len(x.shape) - 1, x.shape[-1] // 2
    places = [divmod(channel, pairs)[::-1] if split_half else divmod(channel, 2) for channel in range(2 * pairs)]
    channels = {place: channel for channel, place in enumerate(places)}
    entries = reshape(matrices, [*matrices.shape[:axis], 4 * pairs])
    diagonal = take(entries, axis, [4 * pair + 3 * row for pair, row in places])
    off_diagonal = take(entries, axis, [4 * pair + 1 + row for pair, row in places])
    partners = take(x, axis, [channels[pair, 1 - row] for pair, row in places])
    return combine(operator.mul, x, diagonal) + combine(operator.mul, partners, off_diagonal)


def _operands(a: Any) -> list[tuple[Any, Any]]:
    """Each tensor to rotate, with the scale of the RMS norm that comes first, if one does."""
    if hasattr(a, "xk"):
        return [(a.xq, None), (a.xk, None)]
    if hasattr(a, "k"):
        return [(a.q, a.q_scale), (a.k, a.q_scale if a.k_scale is None else a.k_scale)]
    return [(a.x, getattr(a, "scale", None))]


def _rotated_width(a: Any, x: Any) -> int:
    return getattr(a, "rot_dim", 0) or x.shape[-1]


def _rope(a: Any, split_half: bool) -> Any:
    results = []
    for x, scale in _operands(a):
        axis, width, rotated = len(x.shape) - 1, x.shape[-1], _rotated_width(a, x)
        x = x if scale is None else layers.rms_norm(x, [width], scale, a.epsilon)
        turned = _rotate(narrow(x, axis, 0, rotated), a.freqs_cis, split_half)
        results.append(
            flow.cat([turned, narrow(x, axis, rotated, width - rotated)], axis) if rotated < width else turned
        )
    return results if len(results) > 1 else results[0]


def _has_a_matrix_per_pair(a: Any) -> bool:
    shape = a.freqs_cis.shape
    return shape[-2:] == (2, 2) and all(
        len(shape) == x.ndim + 2
        and _broadcasts(shape[:-3], x.shape[:-1])
        and 2 * shape[-3] == _rotated_width(a, x) <= x.shape[-1]
        and (scale is None or scale.shape == x.shape[-1:])
        for x, scale in _operands(a)
    )


def _broadcasts(shape: Any, target: Any) -> bool:
    sizes = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in sizes)


def _modulate(normalised: Any, a: Any) -> Any:
    return combine(operator.add, combine(operator.mul, normalised, a.scale + 1), a.shift)


def _keeps_shape(a: Any) -> bool:
    return _broadcasts(a.scale.shape, a.x.shape) and _broadcasts(a.shift.shape, a.x.shape)


for _name in ("apply_rope", "rms_rope", "apply_rope_split_half", "rms_rope_split_half"):
    _build = functools.partial(_rope, split_half=_name.endswith("half"))
    lower(f"comfy_kitchen::{_name} comfy_kitchen::{_name}1", _build, _has_a_matrix_per_pair)
lower(
    "comfy_kitchen::adaln",
    lambda a: _modulate(layers.layer_norm(a.x, [a.x.shape[-1]], None, None, a.eps), a),
    _keeps_shape,
)
lower(
    "comfy_kitchen::rms_adaln", lambda a: _modulate(layers.rms_norm(a.x, [a.x.shape[-1]], None, a.eps), a), _keeps_shape
)
