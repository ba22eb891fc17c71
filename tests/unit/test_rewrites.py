"""Random graphs of views, writes and layers mean the same after the rewrites."""

import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from comfyui_slipstream import compile_module
from comfyui_slipstream.modules.graph.blueprint import Call, Conventions, Structure
from comfyui_slipstream.modules.graph.capture import capture
from comfyui_slipstream.modules.runtime import status
from tools.counters import Gains

# Each takes the module and two tensors of shape [batch, 8, 8, 8], and gives another.
STEPS = [
    lambda m, a, b: m.conv(a),
    lambda m, a, b: m.conv(a) + b,
    lambda m, a, b: b + m.linear(a),
    lambda m, a, b: functional.gelu(m.linear(a)),
    lambda m, a, b: m.linear(functional.silu(m.linear(a))) + b,
    lambda m, a, b: functional.group_norm(a, 2),
    lambda m, a, b: functional.scaled_dot_product_attention(a.contiguous(), b.contiguous(), b.contiguous()),
    lambda m, a, b: a.transpose(1, 3),
    lambda m, a, b: a.contiguous(),
    lambda m, a, b: a.contiguous().view(-1, 64).view(a.shape),
    lambda m, a, b: a.flatten(1).reshape(a.shape),
    lambda m, a, b: functional.dropout(a, 0.5, training=False).to(torch.float32),
    lambda m, a, b: a.add_(b * 0.5),
    lambda m, a, b: functional.silu(a, inplace=True),
    lambda m, a, b: (a[:, 2:5].mul_(-1), a)[1],
    lambda m, a, b: a.clone(),
]


class Scripted(nn.Module):
    def __init__(self, script):
        super().__init__()
        self.script = script
        self.conv = nn.Conv2d(8, 8, 3, padding=1)
        self.linear = nn.Linear(8, 8)

    def forward(self, x, y):
        values = [x, y]
        for step, first, second in self.script:
            values.append(STEPS[step](self, values[first % len(values)], values[second % len(values)]))
        return values[-1] * 2, self.conv(values[-2]) + values[len(values) // 2]


scripts = st.lists(
    st.tuples(st.integers(0, len(STEPS) - 1), st.integers(-2, 3), st.integers(-2, 3)), min_size=2, max_size=7
)


@settings(max_examples=60, phases=[Phase.explicit, Phase.generate])
@given(scripts)
@example([(11, 0, 0), (12, -1, 0), (0, 0, 0)])
def test_results_and_written_arguments_are_stocks(script):
    module, gained = Scripted(script), Gains(status.snapshot)
    compiled = compile_module(module, "aten")
    for batch in (2, 3):  # The second call has no first-use check behind it.
        ours = torch.randn(2, batch, 8, 8, 8).unbind()
        ours, stocks = ([x.clone() for x in ours] for _ in range(2))
        torch.testing.assert_close([compiled(*ours), ours], [module(*stocks), stocks], atol=1e-4, rtol=1e-4)
    assert {engine: count for engine, count in gained().calls.items() if count} == {"aten": 2}


def operators(module, *args):
    structure, call = Structure(module, Conventions()), Call(args, {})
    _, program = capture(structure.blueprint, call.blueprint, call.inputs, structure.weights())
    return [name.removesuffix(".default") for name, _, _ in program.steps]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.drop, self.narrow = nn.Linear(8, 32), nn.Dropout(0.0), nn.Linear(16, 8)

    def forward(self, x):
        values, gate = self.wide(x).chunk(2, dim=-1)
        return x + self.narrow(self.drop(values * functional.gelu(gate)))


def test_a_gated_feed_forward_with_its_residual_is_one_operator():
    module, x = Gated(), torch.randn(2, 5, 8)
    assert operators(module, x) == ["slipstream.feed_forward"]
    torch.testing.assert_close(compile_module(module, "aten")(x), module(x))


class Enlarging(nn.Conv2d):
    def forward(self, x):
        return super().forward(functional.interpolate(x, (2 * x.shape[2], 2 * x.shape[3]))).tanh()


def test_upsampling_is_folded_into_the_convolution(engine, gained):
    module = Enlarging(4, 4, 3, padding=1)
    assert "slipstream.enlarged_conv2d" in operators(module, torch.randn(2, 4, 9, 8))
    for x in (torch.randn(2, 4, 9, 8), torch.randn(3, 4, 5, 11)):
        torch.testing.assert_close(compile_module(module, engine)(x), module(x))
        module.weight.data.mul_(2)
    assert gained().calls[engine] == 2
