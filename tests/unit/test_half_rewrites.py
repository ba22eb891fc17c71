"""The rewrites and kernels for half precision keep a random graph's meaning, whatever else uses its values."""

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch import fx, nn
from torch.nn import functional

from comfyui_slipstream.modules.engines.kernels import choice, half
from comfyui_slipstream.modules.engines.triton.rewrites import rewrite
from comfyui_slipstream.modules.graph.blueprint import Call, Conventions, Structure
from comfyui_slipstream.modules.graph.capture import capture
from comfyui_slipstream.modules.runtime.library import Library
from tools.kernels import DEVICE
from tools.server import relative_error


def attend(m, a, b):
    heads = [layer(x).reshape(-1, 8, 8, 8).transpose(1, 2) for layer, x in zip(m.qkv, (a, b, b), strict=True)]
    return functional.scaled_dot_product_attention(*heads)


# Each takes the module and two tensors of shape [batch, 8, 8, 8], and gives another.
STEPS = [
    lambda m, a, b: m.conv(a),
    lambda m, a, b: m.point(a),
    lambda m, a, b: a + b,
    lambda m, a, b: a + b[:, :, :1, :1],
    lambda m, a, b: a * b,
    lambda m, a, b: torch.addcmul(b[:, :1], a, b),
    lambda m, a, b: torch.add(a, b, alpha=2) + a.shape[0],
    lambda m, a, b: functional.group_norm(a, 2),
    lambda m, a, b: functional.layer_norm(a, [8]),
    lambda m, a, b: functional.rms_norm(a, [8], m.conv.bias, 1e-5),
    lambda m, a, b: functional.silu(a),
    lambda m, a, b: functional.gelu(a, approximate="tanh"),
    lambda m, a, b: torch.cat([b, a], -1)[..., 4:12],
    lambda m, a, b: m.conv(functional.interpolate(a, scale_factor=2.0))[:, :, 3:11, ::2],
    attend,
]


class Scripted(nn.Module):
    def __init__(self, script):
        super().__init__()
        self.script = script
        self.conv, self.point = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1)
        self.qkv = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, y):
        values = [x, y]
        for step, first, second in self.script:
            values.append(STEPS[step](self, values[first % len(values)], values[second % len(values)]))
        return values[-1] - 1, values[len(values) // 2] - 1


def operators_after_rewriting(script):
    """Captured in half precision, and run in float32, where only a wrong rewrite shows."""
    module, inputs = Scripted(script), [torch.randn(2, 8, 8, 8) for _ in range(2)]
    structure, call = Structure(module, Conventions()), Call(tuple(inputs), {})
    halved = ([x.half() for x in tensors] for tensors in (inputs, structure.weights()))
    captured, program = capture(structure.blueprint, call.blueprint, *halved)
    rewrite(graph := program.to_graph())
    graph.lint()
    tensors = [*inputs, *structure.weights()]
    ours = fx.GraphModule(nn.Module(), graph)(*(tensors[index] for index in captured.used))
    for result, expected in zip(ours, module(*inputs), strict=True):
        assert relative_error(result, expected) < 1e-4
    return [node.target.__name__ for node in graph.nodes if node.op == "call_function"]


steps = st.tuples(st.integers(0, len(STEPS) - 1), st.sampled_from([-1, -1, -1, -2, 0]), st.integers(-3, 1))


@settings(max_examples=30, phases=[Phase.explicit, Phase.generate])
@given(st.lists(steps, min_size=2, max_size=7))
@example([(2, 0, 1), (8, -1, 0), (10, -2, 0), (5, -2, -1)])  # The sum is read between the norm and its modulation.
def test_a_random_graph_keeps_its_meaning(script):
    assert operators_after_rewriting(script)


@pytest.mark.parametrize(
    ("script", "name", "count"),
    [
        (
            [(0, 0, 0), (3, -1, 1), (7, -1, 0), (10, -1, 0), (1, -1, 0), (1, -1, 0), (1, -1, 0), (1, -1, 0)],
            "add.Tensor",
            0,
        ),
        ([(4, 0, 1), (2, -1, 0), (8, -1, 0), (5, -1, 1), (2, -1, 3)], "layer_norm", 1),
        ([(13, 0, 0), (1, -1, 0)], "enlarged_conv2d.default", 1),
        ([(14, 0, 0), (10, -1, 0)], "linear.default", 1),
        ([(14, 0, 1), (10, -1, 0)], "linear.default", 2),
    ],
)
def test_chains_are_fused(script, name, count):
    assert operators_after_rewriting(script).count(name) == count


@given(st.integers(1, 2), st.integers(1, 9), st.integers(1, 9), st.integers(1, 3), st.integers(1, 2), st.booleans())
def test_other_methods_of_convolution(batch, height, width, window, stride, has_bias):
    x = torch.randn(batch, 5, height + 2, width + 2, dtype=torch.float64, device=DEVICE)
    weight, bias = x.new_empty(7, 5, window, 3).normal_(), x.new_empty(7).normal_() if has_bias else None
    geometry = [stride, 1], [window // 2, 1]
    assert (
        relative_error(half._unfolded(x, weight, bias, *geometry), functional.conv2d(x, weight, bias, *geometry))
        < 1e-12
    )
    weight = x.new_empty(7, 5, 3, 3).normal_()
    expected = functional.conv2d(functional.interpolate(x, scale_factor=2.0), weight, bias, padding=1)
    assert relative_error(half._folded(x, weight, bias, *expected.shape[2:]), expected) < 1e-12


def test_the_fastest_right_method_is_chosen_once_and_kept_for_the_next_start(monkeypatch, tmp_path):
    ran = []

    def method(name, result):
        return lambda x: (ran.append(name), result(x))[1]

    def refuse(x):
        raise RuntimeError("No kernel.")

    results = {"usual": torch.neg, "slower": torch.neg, "faster": torch.neg, "wrong": torch.abs, "refusing": refuse}
    methods = {name: method(name, result) for name, result in results.items()}
    seconds = {"usual": 3, "slower": 4, "faster": 2, "wrong": 1}
    monkeypatch.setattr(choice, "device_seconds", lambda call, device: (call(), seconds[ran[-1]])[1])
    monkeypatch.setattr(choice.choices, "on_new", choice.choices.on_new)
    x = torch.randn(2, 16).half()
    for expected_calls in (15, 1):
        monkeypatch.setattr(choice.choices, "made", {})
        Library(tmp_path)
        ran.clear()
        assert choice.fastest(methods, x).equal(-x)
        assert (ran[-1], len(ran)) == ("faster", expected_calls)
