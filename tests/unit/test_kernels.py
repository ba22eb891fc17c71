"""The CPU kernels against float64 torch, over random sizes and strides."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional

from comfyui_slipstream.modules.engines.kernels import attention, derived, memory, upsample, winograd
from comfyui_slipstream.modules.engines.kernels.norm import group_norm
from tools.server import relative_error

ours = torch.ops.slipstream
ACTIVATIONS = {
    "none": lambda x: x,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
}


def weight(*shape):
    return torch.nn.Parameter(torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5, requires_grad=False)


def tensor(shape, strided):
    return torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))) if strided else torch.randn(shape)


def doubled(*tensors):
    return [None if x is None else x.double() for x in tensors]


def assert_close(result, expected, tolerance=1e-5):
    assert result.shape == expected.shape
    assert not expected.any() or relative_error(result, expected) < tolerance


@given(
    st.lists(st.integers(0, 24), max_size=3), st.integers(1, 70), st.integers(1, 70),
    st.sampled_from(list(ACTIVATIONS)), st.booleans(), st.booleans(), st.booleans(),
)  # fmt: skip
@example([3, 45001], 8, 70, "none", True, True, False)
def test_linear(batch, width, outputs, activation, has_bias, has_residual, strided):
    x, matrix = tensor([*batch, width], strided), weight(outputs, width)
    bias = torch.randn(2 * outputs)[:: 1 + strided][:outputs] if has_bias else None
    residual = tensor([*batch, outputs], strided) if has_residual and activation == "none" else None
    expected = ACTIVATIONS[activation](functional.linear(*doubled(x, matrix, bias)))
    result = ours.linear(x, matrix, bias, activation, residual)
    assert result.is_contiguous()
    assert_close(result, expected if residual is None else expected + residual)


@given(st.integers(0, 300), st.integers(1, 90), st.sampled_from(list(ACTIVATIONS)), st.booleans(), st.booleans())
@example(4500, 1100, "gelu", True, True)
def test_feed_forward(rows, hidden, activation, gated, has_extras):
    x, first, second = torch.randn(rows, 24), weight(hidden * (1 + gated), 24), weight(16, hidden)
    bias_in, bias_out, residual = (torch.randn(s) if has_extras else None for s in (len(first), 16, (rows, 16)))
    middle = functional.linear(*doubled(x, first, bias_in))
    activate = ACTIVATIONS[activation]
    middle = middle[:, :hidden] * activate(middle[:, hidden:]) if gated else activate(middle)
    expected = functional.linear(middle, *doubled(second, bias_out)) + (residual if has_extras else 0)
    assert_close(ours.feed_forward(x, first, bias_in, activation, gated, second, bias_out, residual), expected)


@given(
    st.integers(1, 3), st.sampled_from([(3, 5), (16, 33), (128, 130), (700, 680)]),
    st.integers(3, 21), st.integers(3, 21),
    st.sampled_from([(3, 1, 1), (3, 1, 1), (3, 2, 1), (1, 1, 0), (3, 1, 0), (2, 2, 0)]), st.booleans(), st.booleans(),
)  # fmt: skip
@example(1, (128, 128), 150, 131, (3, 1, 1), True, False)
@example(1, (700, 680), 30, 27, (3, 1, 1), True, False)
def test_conv2d(batch, channels, height, width, geometry, has_extras, strided):
    size, stride, padding = geometry
    x, kernel = tensor([batch, channels[0], height, width], strided), weight(channels[1], channels[0], size, size)
    bias = torch.randn(2 * channels[1])[::2] if has_extras else None
    expected = functional.conv2d(x, kernel, bias, stride, padding).double()
    residual = torch.randn(expected.shape) if has_extras else None
    result = ours.conv2d(x, kernel, bias, [stride] * 2, [padding] * 2, residual)
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert_close(result, expected + (residual if has_extras else 0))


@given(st.integers(1, 3), st.integers(6, 13), st.integers(6, 13), st.sampled_from([0, 0, 0, 1]), st.booleans())
def test_convolving_an_enlarged_image(batch, height, width, odd, has_bias):
    x, kernel, bias = torch.randn(batch, 6, height, width), weight(5, 6, 3, 3), torch.randn(5) if has_bias else None
    size = 2 * height - odd, 2 * width
    result = ours.enlarged_conv2d(x, kernel, bias, *size)
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert_close(result, functional.conv2d(*doubled(functional.interpolate(x, size), kernel, bias), padding=1))


@given(st.integers(1, 3), st.integers(1, 23), st.integers(1, 23))
def test_winograd_at_any_edge(batch, height, width):
    x, kernel = torch.randn(batch, 6, height, width), weight(5, 6, 3, 3)
    result = winograd.convolve(x.permute(0, 2, 3, 1), winograd.transform(kernel), None)
    assert_close(result.permute(0, 3, 1, 2), functional.conv2d(*doubled(x, kernel), padding=1))


@pytest.mark.parametrize(("queries", "keys", "width"), [(1100, 1000, 40), (4200, 700, 64), (30, 77, 8)])
@pytest.mark.parametrize("sharpness", [0.0, 1.0, 6.0, 60.0])
def test_attention_from_flat_to_sharply_peaked_scores(queries, keys, width, sharpness):
    query, key, value = (torch.randn(1, length, 2, width).transpose(1, 2) for length in (queries, keys, keys))
    expected = functional.scaled_dot_product_attention(*doubled(query * sharpness, key + 2, value))
    stock = functional.scaled_dot_product_attention(query * sharpness, key + 2, value)
    result = ours.attention(query * sharpness, key + 2, value, None)
    assert result.transpose(1, 2).is_contiguous()
    assert_close(result, expected, 5e-6 + 2 * relative_error(stock, expected))


def test_attention_tells_equal_halves_of_a_batch_from_nearly_equal_ones():
    query, key, value = (torch.randn(1, 2, 1024, 8).repeat(4, 1, 1, 1) for _ in range(3))
    value[3, 1, -1] += 100
    expected = functional.scaled_dot_product_attention(query, key, value, scale=0.2)
    assert_close(attention.attention(query, key, value, 0.2), expected)


@pytest.mark.parametrize("mean", [0.0, 30.0])
def test_group_norm_on_a_large_image_far_from_zero(mean):
    x, scale, shift = torch.randn(2, 32, 200, 200) + mean, torch.randn(32), torch.randn(32)
    expected = functional.group_norm(x.double(), 8, *doubled(scale, shift))
    assert_close(group_norm(x.contiguous(memory_format=torch.channels_last), 8, scale, shift, 1e-5), expected, 5e-6)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.data.mul_(1.0001),
        lambda w: w.data[17, 3].add_(1e-3),
        lambda w: w.data.copy_(w.flip(0)),
        lambda w: w.data.copy_(w.flip(1)),
        lambda w: setattr(w, "data", torch.randn(w.shape)),
    ],
)
def test_a_derived_weight_follows_any_change(change):
    matrix = weight(64, 300)
    first = derived.derived(matrix, torch.clone)
    assert derived.derived(matrix, torch.clone) is first
    change(matrix)
    derived.doubt()
    assert derived.derived(matrix, torch.clone).equal(matrix)


@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 1), st.integers(0, 10_000))
def test_within_a_run_a_derived_weight_follows_any_changed_row_or_column(rows, columns, axis, index):
    matrix = weight(rows, columns)
    derived.derived(matrix, torch.clone)
    matrix.data.select(axis, index % matrix.shape[axis]).add_(0.01)
    assert derived.derived(matrix, torch.clone).equal(matrix)


@given(st.lists(st.integers(0, 9), max_size=5).flatmap(lambda s: st.tuples(st.just(s), st.permutations(range(len(s))))))
@example(([1, 140, 257, 250], [0, 2, 3, 1]))
@example(([3, 5, 7, 2], [0, 2, 3, 1]))
def test_changing_the_memory_order_keeps_the_values(case):
    shape, order = case
    x = torch.randn(shape)
    result = memory.in_order(x, order)
    assert result.equal(x) and result.permute(order).is_contiguous()
    back = memory.in_order(result, sorted(order))
    assert back.equal(x) and back.is_contiguous()


@pytest.mark.parametrize(
    ("size", "factors"), [([6, 10], None), ([5, 10], None), (None, [2.0, 2.0]), (None, [2.1, 2.0])]
)
def test_nearest_upsampling(size, factors):
    x = torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    assert upsample.nearest(x, size, factors).equal(functional.interpolate(x, size, factors))
