"""Exact attention as two oneDNN products, with the softmax folded into them.

oneDNN has no `exp` epilogue, but for z < -16, sigmoid(z) is exp(z) to the last bit of a float32. So
each row of scores is shifted that far down, by one more column in the queries and keys, and
normalised at the end. The shift is a guess. A row's sum shows whether it was good, and the rows
where it was not are computed again by torch.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from .hardware import cpu_has
from .onednn import SCRATCH_ELEMENTS, product

_MIN_SCORES_PER_HEAD = 1 << 20
_MAX_BLOCK = 4096
_SAMPLED_KEYS = 64
# Where the best sampled score is put. The true best may lie up to 24 higher.
_SAMPLED_PEAK = -40.0
_LARGEST_EXACT_SUM = 1e-7
_VECTOR_WIDTH = 16


def attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None, *, precision: str = "exact") -> Tensor:
    batch, heads, length, width = query.shape
    if length * key.shape[2] < _MIN_SCORES_PER_HEAD or not (query.numel() and value.numel()):
        return _by_torch(query, key, value, scale).transpose(1, 2).contiguous().transpose(1, 2)
    result = query.new_empty((batch, length, heads, value.shape[3])).transpose(1, 2)
    dtype = torch.bfloat16 if precision != "exact" and cpu_has("fast") else torch.float32
    for item in range(batch):
        # With guidance, the batch's halves are equal until the prompt first enters.
        twin = item - batch // 2
        if 0 <= twin < item and all(_equal(x[item], x[twin]) for x in (query, key, value)):
            result[item] = result[twin]
            continue
        for head in range(heads):
            parts = query[item, head], key[item, head], value[item, head]
            _one_head(*parts, width**-0.5 if scale is None else scale, dtype, result[item, head])
    return result


def _one_head(query: Tensor, key: Tensor, value: Tensor, scale: float, dtype: torch.dtype, result: Tensor) -> None:
    width = value.shape[1]
    # A column of ones makes the second product give the sums too. It is free unless it starts a new vector.
    sums_in_product = width % _VECTOR_WIDTH != 0
    keys = functional.pad(key * scale, (0, 1), value=1.0).to(dtype).contiguous()
    values = functional.pad(value, (0, -width % _VECTOR_WIDTH), value=1.0).to(dtype).contiguous()
    sampled = keys[:: max(1, len(keys) // _SAMPLED_KEYS)].contiguous()
    shifted = functional.pad(query.to(dtype), (0, 1))
    shifted[:, -1] = _SAMPLED_PEAK - product(shifted, sampled).amax(1)
    # By measurement: float32 is fastest with many queries at a time, and bfloat16 with many keys.
    is_exact = dtype == torch.float32
    query_block = min(len(query), _MAX_BLOCK) if is_exact else SCRATCH_ELEMENTS // min(len(keys), _MAX_BLOCK)
    key_block = max(1, SCRATCH_ELEMENTS // query_block // _SAMPLED_KEYS) * _SAMPLED_KEYS if is_exact else _MAX_BLOCK
    blocks = [(k, v.t()) for k, v in zip(keys.split(key_block), values.split(key_block), strict=True)]

    total, sums = query.new_zeros((len(query), values.shape[1])), query.new_zeros((len(query), 1))
    for queries, part, part_sums in zip(*(x.split(query_block) for x in (shifted, total, sums)), strict=True):
        for block_keys, block_values in blocks:
            scores = product(queries, block_keys, None, "sigmoid")
            part += product(scores, block_values)
            if not sums_in_product:
                part_sums += scores.sum(1, keepdim=True)
    sums = total[:, width : width + 1] if sums_in_product else sums
    torch.div(total[:, :width], sums, out=result)
    missed = ~((sums[:, 0] < _LARGEST_EXACT_SUM) & (sums[:, 0] > 0))
    if missed.any():
        result[missed] = _by_torch(query[missed][None, None], key[None, None], value[None, None], scale)[0, 0]


def _by_torch(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    return functional.scaled_dot_product_attention(query, key, value, scale=scale)


def _equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first[0, 0], second[0, 0]) and torch.equal(first, second)
