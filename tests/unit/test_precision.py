"""The lossy kernels against the exact ones, and `precision` through `compile_module`."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from comfyui_slipstream import compile_module
from comfyui_slipstream.modules.engines.kernels import gpu, rounding
from comfyui_slipstream.modules.graph.precision import is_lowered, lowered
from comfyui_slipstream.modules.graph.program import Input, Program
from tools.server import relative_error
from tools.weights import randomise

ours = torch.ops.slipstream
BOUNDS = {"fast": 1e-2, "8bit": 5e-2}


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5, requires_grad=False)


def assert_lossy_but_close(operator, precision, *arguments):
    exact, result = operator(*arguments), operator(*arguments, precision=precision)
    assert (result.dtype, result.shape, result.stride()) == (exact.dtype, exact.shape, exact.stride())
    assert 1e-4 < relative_error(result, exact) < BOUNDS[precision]


@given(
    rows=st.integers(64, 300), width=st.integers(32, 99), outputs=st.integers(32, 99),
    activation=st.sampled_from(["none", "gelu", "gelu_tanh", "silu"]), has_extras=st.booleans(),
    offset=st.sampled_from([0, 3, -3]),
)  # fmt: skip
def test_linear(precision, rows, width, outputs, activation, has_extras, offset):
    x, bias = torch.randn(width, rows).t() + offset, torch.randn(2 * outputs)[::2] if has_extras else None
    residual = torch.randn(rows, outputs) if has_extras and activation == "none" else None
    assert_lossy_but_close(ours.linear, precision, x, weight(outputs, width), bias, activation, residual)


@given(rows=st.integers(64, 300), hidden=st.integers(32, 90), outputs=st.sampled_from([8, 40]), gated=st.booleans())
@example(rows=4500, hidden=1100, outputs=40, gated=True)
def test_feed_forward(precision, rows, hidden, outputs, gated):
    first, second = weight(hidden * (1 + gated), 48), weight(outputs, hidden)
    arguments = first, torch.randn(len(first)), "gelu", gated, second, None, torch.randn(rows, outputs)
    assert_lossy_but_close(ours.feed_forward, precision, torch.randn(rows, 48), *arguments)


@given(
    batch=st.integers(1, 3), height=st.integers(8, 21), width=st.integers(8, 21), channels=st.integers(32, 70),
    geometry=st.sampled_from([(3, 1, 1), (3, 2, 1), (1, 1, 0), (3, 1, 0), (2, 2, 0)]),
    offset=st.sampled_from([0, 3, -3]),
)  # fmt: skip
def test_conv2d(precision, batch, height, width, channels, geometry, offset):
    size, stride, padding = geometry
    x, kernel = torch.randn(batch, channels, height, width) + offset, weight(33, channels, size, size)
    assert_lossy_but_close(ours.conv2d, precision, x, kernel, torch.randn(33), [stride] * 2, [padding] * 2, None)


@pytest.mark.parametrize("precision", ["fast"], indirect=True)
@pytest.mark.parametrize("width", [40, 64])
def test_attention(precision, width):
    parts = [torch.randn(1, 1100, 2, width).transpose(1, 2) for _ in range(3)]
    assert_lossy_but_close(ours.attention, precision, *parts, None)


@pytest.mark.parametrize("precision", ["8bit"], indirect=True)
@pytest.mark.parametrize("in_weight", [False, True])
def test_a_layer_with_outliers_is_kept_higher(precision, in_weight):
    x, matrix = torch.randn(128, 640), weight(64, 640)
    outlying, other = (matrix.data, x) if in_weight else (x, matrix.data)
    outlying[:, 0] *= 300
    other[:, 0] = 0
    result = ours.linear(x, matrix, None, "none", None, precision=precision)
    assert relative_error(result, x @ matrix.t()) < BOUNDS["fast"]


@pytest.mark.parametrize("value", [0.0, float("inf"), float("nan")])
def test_tensors_without_a_range_are_not_rounded(value):
    assert rounding.round_whole(torch.full((64, 32), value)) is None


def test_the_gpu_kernels_arithmetic_on_the_cpu():
    x, matrix, bias = torch.randn(2, 40, 64), weight(48, 64), torch.randn(48)
    assert (
        1e-3 < relative_error(gpu.linear(x, matrix, bias, "none", None, precision="8bit"), x @ matrix.t() + bias) < 0.02
    )
    gpu.linear(x, matrix, bias, "none", None, precision="fast")
    assert not torch.backends.cuda.matmul.allow_fp16_accumulation


@pytest.mark.parametrize(("dtype", "has_fast"), [("float16", True), ("bfloat16", False)])
def test_lowering_a_gpu_program(dtype, has_fast):
    inputs = [Input([64, 64], dtype, "cuda:0", is_weight, False) for is_weight in (False, True)]
    step = ["aten.linear.default", {"tuple": [{"ref": 0}, {"ref": 1}]}, {"dict": []}]
    program = Program(inputs, [step], {"tuple": [{"ref": 2}]})
    assert (lowered(program, "fast") is not None) == has_fast
    assert is_lowered(lowered(program, "8bit")) and not is_lowered(program)
    x, matrix = torch.randn(64, 64), weight(64, 64)
    assert relative_error(lowered(program, "8bit").to_module()(x, matrix)[0], x @ matrix.t()) < BOUNDS["8bit"]


@torch.inference_mode()
def test_compile_module_needs_no_new_capture_and_follows_the_weights(engine, precision, gained):
    model, x = randomise(nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64))), torch.randn(80, 64)
    compile_module(model, "aten")(x)
    lossy = compile_module(model, engine, precision=precision)
    gained()
    for seed in (1, 2):
        randomise(model, seed)
        error = relative_error(lossy(x), model(x))
        assert error < 1e-5 if engine == "oneflow" else 1e-4 < error < BOUNDS[precision]
    gain = gained()
    assert (gain.calls[engine], gain.compiles, gain.fallbacks) == (2, engine == "inductor", [])
