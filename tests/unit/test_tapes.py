"""A recording of random views, writes and layout changes gives the same bits after hoisting, for any inputs."""

import types

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from comfyui_slipstream.modules.engines.kernels.memory import in_order
from comfyui_slipstream.modules.graph.errors import Uncapturable
from comfyui_slipstream.modules.runtime.replay.recorder import Recorder
from comfyui_slipstream.modules.runtime.replay.rewrites import staged, tidied
from comfyui_slipstream.modules.runtime.replay.tape import Routine

PLAIN, CHANNELS_LAST = (0, 1, 2, 3), (0, 2, 3, 1)


def block(a, b):
    """As a region does: into its own layout, and its fresh result into stock's."""
    return in_order(in_order(a, CHANNELS_LAST).neg() * in_order(b, CHANNELS_LAST), PLAIN)


def halves_and_a_write(a, b):
    values, _ = a.sort(1)
    return values.mul_(2)


# Each takes two tensors of shape [2, 4, 4, 4], and gives another.
STEPS = [
    block,
    block,
    lambda a, b: a + b,
    lambda a, b: a * 0.5,
    lambda a, b: a.add_(b.clone()),
    lambda a, b: (a[:, 1:3].mul_(-1), a)[1],
    lambda a, b: a.transpose(1, 3),
    lambda a, b: a.contiguous().view(-1).flip(0).view(a.shape),
    lambda a, b: torch.cat([a, b], 1)[:, 2:6],
    lambda a, b: torch.zeros(2, 4, 4, 4) + torch.tensor([1.0, 2.0, 3.0, 4.0]),
    lambda a, b: a.index_select(1, torch.arange(4).flip(0)),
    halves_and_a_write,
]


def forward(script, leaves):
    values = [leaf * 1 for leaf in leaves]
    for step, first, second in script:
        values.append(STEPS[step](values[first % len(values)], values[second % len(values)]))
    return [block(values[-1], values[0]), values[len(values) // 2] + 1]


@torch.inference_mode()
def record(function, leaves, input_count=2):
    recorder = Recorder(leaves[:input_count], leaves[input_count:])
    with recorder.listening():
        outputs = function(leaves)
    return tidied(recorder.tape(outputs))


def noise(count=3):
    return [torch.randn(2, 4, 4, 4) for _ in range(count)]


scripts = st.lists(st.tuples(st.integers(0, len(STEPS) - 1), st.integers(-3, 3), st.integers(-3, 3)), max_size=10)


@settings(max_examples=400)
@given(scripts, st.sampled_from([0, 600, 10**6]))
@example([(2, 0, 1), (5, 1, 0), (2, -2, -1)], 10**6)  # A steady tensor is read, and written to afterwards.
@example([(0, 1, 2), (4, -1, 0)], 10**6)  # A varying tensor is added to a steady block's result.
@torch.inference_mode()
def test_hoisting_changes_no_bit(script, max_bytes):
    tape = record(lambda leaves: forward(script, leaves), noise())
    _, steady, weight = noise()
    stages = staged(tape, {1}, max_bytes)
    hoisted = dict(zip(stages.once.outputs, stages.once.run({1: steady, 2: weight}), strict=True))
    assert sum({tape.owners[slot]: tape.sizes[slot] for slot in hoisted}.values()) <= max_bytes
    for x in noise():
        leaves = [x, steady, weight]
        given_values = dict(enumerate(leaves))
        for routine, values in (
            (stages.each, hoisted | given_values),
            (Routine(tape.steps, tape.outputs), given_values),
        ):
            for ours, expected in zip(routine.run(values), forward(script, leaves), strict=True):
                assert ours.equal(expected)


def test_steady_work_and_layout_changes_between_blocks_leave_the_step():
    def model(leaves):
        x, prompt, weight = leaves
        return [block(block(x, weight).add_(x), (prompt @ weight).sin())]

    tape = record(model, noise())
    names = [[step.function.__name__ for step in routine.steps] for routine in vars(staged(tape, {1}, 10**6)).values()]
    assert {"matmul.default", "sin.default"} <= set(names[0]) - set(names[1])
    assert names[1].count("_as_it_lies") == 1
    assert not staged(tape, set(), 0).once.steps


@torch.inference_mode()
def test_a_copy_stays_a_copy_while_its_source_is_in_use():
    def model(leaves):
        source = leaves[0] * 2
        return [block(in_order(source, CHANNELS_LAST).add_(leaves[1]), leaves[2]), source - 1]

    tape, leaves = record(model, noise()), noise()
    assert all(map(torch.equal, Routine(tape.steps, tape.outputs).run(dict(enumerate(leaves))), model(leaves)))


def test_the_peak_counts_what_is_alive_at_once():
    tape = record(lambda leaves: [(leaves[0].sin().mT.cos() + leaves[2].exp()).tanh()], noise())
    assert Routine(tape.steps, tape.outputs).peak_bytes(tape) == 3 * 512


outside = types.SimpleNamespace(tensor=torch.ones(4))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.sum().item(), "depend on the values"),
        (lambda x: x + 1 if x.sum() > 0 else x - 1, "depend on the values"),
        (lambda x: x[x > 0], "depend on the values"),
        (lambda x: torch.where(x)[0], "depend on the values"),
        (lambda x: x.unique(), "depend on the values"),
        (lambda x: x + torch.rand(4), "random numbers"),
        (lambda x: x + outside.tensor, "neither an argument nor a weight"),
        (lambda x: x[0].add_(1) + 1, "writes to an argument"),
        (lambda x: x[0], "returns a view"),
    ],
)
def test_what_a_tape_could_not_repeat_is_refused(function, reason):
    with pytest.raises(Uncapturable, match=reason):
        record(lambda leaves: [function(leaves[0])], noise())


@pytest.mark.parametrize("dropout", [torch.dropout, torch.feature_dropout, torch.alpha_dropout])
@torch.inference_mode()
def test_a_dropout_is_noise_only_if_it_drops_something(dropout):
    def model(rate, trains):
        return lambda leaves: [dropout(leaves[0].sin(), rate, trains) + 1]

    for idle in (model(0.0, True), model(0.5, False)):
        tape, leaves = record(idle, noise()), noise()
        assert Routine(tape.steps, tape.outputs).run(dict(enumerate(leaves)))[0].equal(leaves[0].sin() + 1)
    with pytest.raises(Uncapturable, match="random numbers"):
        record(model(0.5, True), noise())
