"""The table's entries that only move values."""

from __future__ import annotations

from typing import Any

import oneflow as flow
import torch

from . import layers
from .layers import expand, narrow, reshape
from .table import axis_of, lower


def _permute(a: Any) -> Any:
    return flow.permute(a.x, [axis_of(a, axis) for axis in a.dims])


def _move_axes(a: Any) -> Any:
    sources, places = (
        [axis_of(a, axis) for axis in ([axes] if isinstance(axes, int) else axes)] for axes in (a.source, a.destination)
    )
    order = [axis for axis in range(a.result.ndim) if axis not in sources]
    for place, source in sorted(zip(places, sources, strict=True)):
        order.insert(place, source)
    return flow.permute(a.x, order)


def _slice(a: Any) -> Any:
    axis = axis_of(a, a.dim)
    kept = range(a.x.shape[axis])[a.start : a.end : a.step]
    return narrow(a.x, axis, kept.start, len(kept)) if a.step == 1 else layers.take(a.x, axis, list(kept))


def _pieces(a: Any) -> list[Any]:
    axis, start, pieces = axis_of(a, a.dim), 0, []
    for piece in a.result:
        is_unbound = piece.ndim < len(a.x.shape)
        length = 1 if is_unbound else piece.shape[axis]
        pieces.append(reshape(narrow(a.x, axis, start, length), piece.shape))
        start += length
    return pieces


def _stack(a: Any) -> Any:
    axis = a.dim % a.result.ndim
    shape = [1 if index == axis else size for index, size in enumerate(a.result.shape)]
    return flow.cat([reshape(tensor, shape) for tensor in a.tensors], axis)


def _repeat(a: Any) -> Any:
    sizes = [1] * (a.result.ndim - len(a.x.shape)) + list(a.x.shape)
    x = reshape(a.x, sizes)
    for axis, count in enumerate(a.repeats):
        x = flow.cat([x] * count, axis) if count > 1 else x
    return x


def _repeat_interleave(a: Any) -> Any:
    return layers.take(a.x, axis_of(a, a.dim), [index // a.repeats for index in range(a.result.shape[a.dim])])


def _pad_with_constant(a: Any) -> Any:
    x = a.x
    for offset in range(len(a.pad) // 2):
        axis = len(x.shape) - 1 - offset
        before, after = (
            [layers.filled(x, [*x.shape[:axis], size, *x.shape[axis + 1 :]], a.value or 0)] if size else []
            for size in a.pad[2 * offset : 2 * offset + 2]
        )
        x = flow.cat([*before, x, *after], axis) if before or after else x
    return x


def _pad(a: Any) -> Any:
    if getattr(a, "mode", "constant") == "constant":
        return _pad_with_constant(a)
    x = a.x
    for offset in range(len(a.pad) // 2):
        axis = len(x.shape) - 1 - offset
        positions = torch.arange(x.shape[axis], device="cpu").view(1, 1, -1)
        sources = torch.nn.functional.pad(positions, list(a.pad[2 * offset : 2 * offset + 2]), a.mode)
        x = layers.take(x, axis, sources.flatten().tolist())
    return x


def enlarge(a: Any) -> Any:
    x = a.x
    for axis in range(2, a.result.ndim):
        x = layers.take(x, axis, layers.nearest_sources(x.shape[axis], a.result.shape[axis]))
    return x


def _is_whole_factor_or_sized(a: Any) -> bool:
    """With any other factor, the two sizes do not tell which pixel is nearest."""
    factors = (
        getattr(a, "scale_factors", None) or [getattr(a, f"scales_{axis}", None) for axis in "dhw"][-a.x.ndim + 2 :]
    )
    sizes = zip(factors, a.x.shape[2:], a.result.shape[2:], strict=True)
    return all(factor is None or (factor % 1 == 0 and after == before * factor) for factor, before, after in sizes)


lower("reshape view reshape_as view_as flatten unflatten squeeze unsqueeze", lambda a: reshape(a.x, a.result.shape))
lower("contiguous clone to type_as", lambda a: a.x)
lower("permute", _permute)
lower("transpose", lambda a: flow.transpose(a.x, axis_of(a, a.dim0), axis_of(a, a.dim1)))
lower("movedim", _move_axes)
lower("expand expand_as", lambda a: expand(a.x, a.result.shape))
lower("slice", _slice)
lower("narrow", lambda a: narrow(a.x, axis_of(a, a.dim), a.start % a.x.shape[a.dim], a.length))
lower("select", lambda a: reshape(narrow(a.x, axis_of(a, a.dim), a.index % a.x.shape[a.dim], 1), a.result.shape))
lower("chunk split split_with_sizes unbind", _pieces)
lower("cat concat", lambda a: flow.cat(list(a.tensors), a.dim % a.result.ndim))
lower("stack", _stack)
lower("repeat", _repeat, lambda a: max(a.repeats) <= 64)
lower("repeat_interleave", _repeat_interleave, lambda a: isinstance(a.repeats, int) and a.dim is not None)
lower("pad constant_pad_nd", _pad, lambda a: min(a.pad, default=0) >= 0)
lower("upsample_nearest2d upsample_nearest3d", enlarge, _is_whole_factor_or_sized)
