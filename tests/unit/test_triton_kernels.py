"""Each Triton operator against its meaning in float32, over random sizes and strides.

Without a GPU the kernels run in Triton's interpreter.
"""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

pytest.importorskip("triton")
pytest.importorskip("comfy_kitchen")

from comfyui_slipstream import compile_module
from comfyui_slipstream.modules.engines import ENGINES
from comfyui_slipstream.modules.engines.triton import operators, plain
from comfyui_slipstream.modules.runtime.library import Library, library_in
from tools import paths
from tools.kernels import DEVICE, counted_launches
from tools.server import relative_error

few = settings(max_examples=12)
activations = st.sampled_from(list(plain.ACTIVATIONS))
dtypes = st.sampled_from([torch.float16, torch.bfloat16])
# One rounding. The interpreter cuts a bfloat16 off, where a card rounds it.
BOUNDS = {torch.float16: 4e-4, torch.bfloat16: 6e-3}


def noise(*shape, dtype=torch.float16, is_slice=False):
    whole = torch.randn(*shape[:-1], shape[-1] + 3 * is_slice, device=DEVICE).to(dtype)
    return whole[..., 1:-2] if is_slice else whole


def assert_means_the_same(meaning, *args, launches):
    with counted_launches() as launched:
        ours = tree_leaves(operators.OPERATORS[meaning](*args))
    exact = tree_leaves(meaning(*tree_map_only(torch.Tensor, torch.Tensor.float, args)))
    assert len(launched) == launches
    for result, expected, stock in zip(ours, exact, tree_leaves(meaning(*args)), strict=True):
        assert (result.shape, result.dtype) == (stock.shape, stock.dtype)
        assert result.equal(stock) if not launches else relative_error(result, expected) < BOUNDS[result.dtype]


@few
@given(
    st.integers(1, 2), st.sampled_from([(1, 3), (2, 10), (3, 30), (32, 4)]), st.integers(2, 11), st.integers(1, 9),
    st.sampled_from([None, "each", "shared", "image"]), st.booleans(), activations, dtypes,
)  # fmt: skip
@example(1, (2, 2), 100, 90, None, True, "silu", torch.float16)  # Several tiles to a strip.
def test_group_norm(batch, groups, height, width, added, is_affine, activation, dtype):
    channels = groups[0] * groups[1]
    x = noise(batch, height, width, channels, dtype=dtype).permute(0, 3, 1, 2)
    shape = {"each": (batch, channels, 1, 1), "shared": (1, channels, 1, 1), "image": x.shape}.get(added)
    offset, weight, bias = (noise(channels, dtype=dtype) if is_affine else None for _ in range(3))
    extra = shape and noise(*shape, dtype=dtype) * (added != "image")  # That sum is rounded, so it is kept exact here.
    args = x, None if added == "image" else offset, extra, groups[0], weight, bias, 1e-5, activation
    assert_means_the_same(plain.group_norm, *args, launches=3 + (added == "image"))


def test_group_norm_of_values_far_from_zero():
    x = (noise(1, 8, 40, 40) * 2 + 2000).contiguous(memory_format=torch.channels_last)
    assert_means_the_same(plain.group_norm, x, None, None, 2, None, None, 1e-6, "none", launches=3)


@few
@given(st.integers(1, 2), st.sampled_from([3, 64, 320]), st.integers(1, 5), st.booleans(), dtypes)
def test_finish_conv(batch, channels, side, has_residual, dtype):
    x, residual = (noise(batch, channels, side, 7, dtype=dtype) for _ in range(2))
    args = x, noise(channels, dtype=dtype), residual if has_residual else None
    assert_means_the_same(plain.finish_conv, *args, launches=1)


rows = st.tuples(st.integers(1, 2), st.integers(1, 20), st.sampled_from([5, 64, 320, 1000]))


@few
@given(rows, st.booleans(), activations, dtypes)
def test_pointwise_operators(shape, is_slice, activation, dtype):
    x, other = (noise(*shape, dtype=dtype, is_slice=is_slice) for _ in range(2))
    gate = noise(shape[0], 1, shape[2], dtype=dtype, is_slice=is_slice)
    assert_means_the_same(plain.gated_sum, x, gate, other, launches=1)
    assert_means_the_same(plain.gated_sum, gate[0, 0], x, other, launches=1)
    assert_means_the_same(plain.gated_unit, x, other, activation, launches=1)
    assert_means_the_same(plain.append_activated, other[..., :3], x, activation, -1, launches=2)


@settings(max_examples=20)
@given(rows, st.integers(0, 2), st.booleans(), st.booleans(), st.booleans(), st.booleans(), dtypes)
def test_layer_norm(shape, terms, is_rms, is_affine, is_modulated, is_slice, dtype):
    x, residual = (noise(*shape, dtype=dtype, is_slice=is_slice) + 3 for _ in range(2))
    gate, scale, shift = (noise(shape[0], 1, shape[2], dtype=dtype, is_slice=is_slice) for _ in range(3))
    weight, bias = (noise(shape[2], dtype=dtype) if is_affine else None for _ in range(2))
    summed = x, gate if terms == 2 else None, residual if terms else None
    norm = (True, weight, None, None) if is_rms else (False, weight, bias, 1e-6)
    assert_means_the_same(
        plain.layer_norm, *summed, *norm, *((scale, shift) if is_modulated else (None, None)), launches=1
    )


@few
@given(st.integers(1, 2), st.integers(2, 3), st.lists(st.integers(2, 4), min_size=1, max_size=2), st.booleans(), dtypes)
def test_norm_of_each_head_and_rotation(batch, heads, lengths, heads_first, dtype):
    parts = [noise(batch, length, 3, heads, 16, dtype=dtype)[:, :, 1] for length in lengths]
    matrices = noise(batch if heads_first else 1, sum(lengths), 1, 8, 2, 2, dtype=torch.float32)
    if heads_first:
        *parts, matrices = (x.transpose(1, 2) for x in (*parts, matrices))
    args = parts, [noise(16, dtype=dtype) for _ in parts], None, 1 + heads_first, None, matrices
    assert_means_the_same(plain.norm_and_rotate, *args, launches=len(parts))


def test_norm_of_all_heads_and_rotation():
    args = [noise(2, 5, 48)], [noise(48)], 1e-6, 0, [2, 5, 3, 16], noise(1, 5, 1, 8, 2, 2, dtype=torch.float32)
    assert_means_the_same(plain.norm_and_rotate, *args, launches=1)


def test_tensors_that_no_kernel_suits_get_torchs_own_result():
    x = noise(2, 4, 8)
    unsuited = [
        (plain.gated_sum, x, x.float(), x),
        (plain.gated_sum, x, noise(2, 4, 1), x),
        (plain.gated_unit, x.mT, x.mT, "gelu"),
        (plain.gated_unit, x[None], x[None], "silu"),
        (plain.append_activated, x, x, "gelu", 1),
        (plain.layer_norm, x[:0], None, None, False, None, None, 1e-6, None, None),
        (plain.layer_norm, x[:, :1], None, None, False, None, None, 1e-6, x, x),
        (plain.group_norm, x, None, None, 2, None, None, 1e-6, "silu"),
        (plain.finish_conv, x[None], None, noise(1, 1, 4, 8)),
        (plain.norm_and_rotate, [x[None]], [x[0, 0]], None, 0, None, noise(1, 2, 4, 4, 2, 2, dtype=torch.float32)),
    ]
    for meaning, *args in unsuited:
        assert_means_the_same(meaning, *args, launches=0)


class Normalised(torch.nn.Linear):
    def forward(self, x):
        return torch.layer_norm(super().forward(x) + x, [64])


def test_auto_builds_the_engine_in_the_worker_times_it_and_keeps_both(monkeypatch, tmp_path, gained):
    monkeypatch.setenv("SLIPSTREAM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "none")
    monkeypatch.setattr(ENGINES["triton"], "missing", lambda device_type: None)
    layer, x = Normalised(64, 64).to(DEVICE).half(), noise(2, 4, 64)
    assert relative_error(compile_module(layer, first_run="wait")(x), layer(x)) < 1e-3
    assert gained().compiles == 2

    (digest,) = library_in(None)._executables
    restarted = Library(tmp_path).executable(digest)
    assert restarted.select("triton", None) == "triton" and restarted.select("auto", None) in restarted._seconds
    assert {"aten", "triton"} <= restarted._seconds.keys() and not restarted.jobs


def test_the_kernels_compile_for_real_cards_without_spills_and_once_for_all_sizes(tmp_path):
    environment = {
        **os.environ,
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path),
        "SLIPSTREAM_TOOLS_READY": "1",
    }
    table = subprocess.check_output(
        [sys.executable, paths.PACK / "tools/run.py", "kernels"], env=environment, text=True
    )
    found = [[cell.strip() for cell in line.split("|")[2:-1]] for line in table.splitlines()[2:]]
    assert len({(kernel, card) for kernel, card, *_ in found}) == 5 * 3
    for kernel, _, _, spilled, widest_load, added in found:
        assert (spilled, added) == ("0", "0")
        assert widest_load == "16" or kernel == "group_factors"
