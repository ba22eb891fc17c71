"""Whatever a forward reads is an input or part of the key. Each change here is made after a compile."""

import importlib
import random
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from comfyui_slipstream import compile_module
from comfyui_slipstream.modules.graph.blueprint import Call, Conventions, Structure
from comfyui_slipstream.modules.graph.fingerprint import digest
from comfyui_slipstream.modules.runtime.run import Host, Run
from comfyui_slipstream.modules.runtime.settings import Settings
from comfyui_slipstream.modules.runtime.tree import Tree

GAIN = 1.0
TABLE = {"gain": 1.0}
SETTINGS = types.SimpleNamespace(gain=1.0)
OFFSET = torch.ones(4)
CALLS = 0


def helper(x):
    return x * GAIN


class Reader(nn.Module):
    class_gain = 1.0

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.gain, self.gains, self.config = 1.0, [1.0], types.SimpleNamespace(gain=1.0)
        self.activation = torch.tanh
        self.plain_tensor = torch.ones(4)
        self.register_buffer("buffer", torch.ones(4))

    def forward(self, x):
        x = self.activation(helper(self.linear(x))) * self.plain_tensor * self.buffer
        x = x * self.gain * sum(self.gains) * self.config.gain * self.class_gain * getattr(self, "late", 1)
        return x * TABLE["gain"] * SETTINGS.gain * (1 if self.training else 2)


CHANGES = {
    "attribute": lambda m, patch: patch.setattr(m, "gain", 2.0),
    "new attribute": lambda m, patch: setattr(m, "late", 2),
    "list in place": lambda m, patch: m.gains.append(1.0),
    "nested object": lambda m, patch: patch.setattr(m.config, "gain", 2.0),
    "function attribute": lambda m, patch: patch.setattr(m, "activation", torch.sigmoid),
    "tensor attribute": lambda m, patch: m.plain_tensor.mul_(2),
    "buffer": lambda m, patch: setattr(m, "buffer", torch.full((4,), 2.0)),
    "weight in place": lambda m, patch: m.linear.weight.data.neg_(),
    "bias removed": lambda m, patch: setattr(m.linear, "bias", None),
    "child replaced": lambda m, patch: setattr(m, "linear", nn.Sequential(nn.Linear(4, 4), nn.ReLU())),
    "eval": lambda m, patch: m.eval(),
    "class attribute": lambda m, patch: patch.setattr(Reader, "class_gain", 2.0),
    "class method": lambda m, patch: patch.setattr(Reader, "forward", lambda self, x: self.linear(x)),
    "torch function": lambda m, patch: patch.setattr(nn.functional, "linear", lambda x, w, b: x @ w + b),
    "global": lambda m, patch: patch.setitem(globals(), "GAIN", 2.0),
    "global function": lambda m, patch: patch.setitem(globals(), "helper", lambda x: x + 1),
    "global dict": lambda m, patch: patch.setitem(TABLE, "gain", 2.0),
    "global object": lambda m, patch: patch.setattr(SETTINGS, "gain", 2.0),
    "hook": lambda m, patch: m.linear.register_forward_hook(lambda module, args, out: out + 1),
    "instance forward": lambda m, patch: setattr(m.linear, "forward", lambda x: x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(change, monkeypatch, gained):
    module, x = Reader(), torch.randn(3, 4)
    compiled = compile_module(module, "aten")
    before = compiled(x)
    assert gained().calls["aten"] == 1
    CHANGES[change](module, monkeypatch)
    assert not torch.allclose(module(x), before)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), module(x))
    gain = gained()
    assert gain.calls["aten"] == 2 or (change in ("hook", "instance forward") and gain.splits)


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)

    def forward(self, x, options=None):
        return self.function(self.linear(x), options)


def count_calls(x, _):
    global CALLS
    CALLS += 1
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, _: x * random.random(), "changes from call to call"),
        (lambda x, _: x + OFFSET, "neither an argument nor held"),
        (lambda x, _: x if x.sum() > 0 else -x, "depend on the values"),
        (count_calls, "writes the global variable CALLS"),
    ],
)
def test_what_cannot_be_keyed_runs_as_stock_around_compiled_layers(function, reason, gained):
    class Fresh(Wrapped):
        pass

    Fresh.__name__ = reason
    module, x = Fresh(function), torch.randn(3, 4)
    compiled = compile_module(module, "aten")
    compiled(x)
    gain = gained()
    assert (gain.calls["aten"], gain.calls["eager"]) == (1, 1)
    assert any(reason in split.partition(": ")[2] for split in gain.splits)
    random.seed(0)
    ours = compiled(x)
    random.seed(0)
    torch.testing.assert_close(ours, module(x))


class WithOptions(Host):
    options_name = "options"


def test_only_options_that_are_read_are_in_the_key(gained):
    def function(x, options):
        copied = {name: options[name] for name in options}
        options["rows"] = x.shape[0]
        return x * copied["gain"] + copied["nested"]["shift"]

    module = Wrapped(function)
    tree = Tree(module, includes_root=True)

    def compiles(rows=3, gain=2.0, unread=0):
        x = torch.randn(rows, 4)
        options = {"gain": gain, "unread": unread, "nested": {"shift": torch.randn(4), "patch": print}}
        with tree.serving(Run(Settings("aten"), WithOptions())):
            result = module(x, options)
        assert options["rows"] == rows
        torch.testing.assert_close(result, module(x, options))
        gain = gained()
        assert (gain.calls["aten"], gain.calls["eager"]) == (1, 0)
        return gain.compiles

    assert [compiles(), compiles(unread=1), compiles(rows=5), compiles(gain=3.0), compiles()] == [1, 0, 0, 1, 0]


scalars = (
    st.none() | st.booleans() | st.integers(-3, 3) | st.sampled_from([0.0, -0.0, 1.0, 0.5]) | st.text("a1", max_size=2)
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(st.text("k", max_size=2), inner),
)


@given(st.lists(values, min_size=2, max_size=30))
def test_keys_are_equal_exactly_when_values_are(candidates):
    def keys(value):
        module = nn.Linear(2, 2)
        module.extra = value
        return digest(Structure(module, Conventions()).blueprint), digest(Call(((value,),), {}).blueprint)

    pairs = {(repr(value), *keys(value)) for value in candidates}
    assert all(len({pair[column] for pair in pairs}) == len(pairs) for column in range(3))


@pytest.mark.parametrize(("reads_it", "captures"), [(False, 1), (True, 3)])
def test_a_blocks_number_is_in_the_key_only_if_it_is_read(reads_it, captures, gained):
    class Numbered(nn.Module):
        def __init__(self, layer_id):
            super().__init__()
            self.layer_id, self.linear = layer_id, nn.Linear(4, 4)

        def forward(self, x):
            return self.linear(x) + (self.layer_id if reads_it else 7)

    module, x = nn.Sequential(*map(Numbered, range(3))), torch.randn(3, 4)
    torch.testing.assert_close(compile_module(module, "aten")(x), module(x))
    gain = gained()
    assert (gain.compiles, gain.calls["aten"]) == (captures, 3)


def test_a_value_that_changes_at_every_call_stops_being_captured(gained):
    module, x = Wrapped(lambda x, gain: x * gain), torch.randn(3, 4)
    compiled = compile_module(module, "aten")
    for step in range(40):
        torch.testing.assert_close(compiled(x, step / 7), module(x, step / 7))
    gain = gained()
    assert gain.compiles <= 33 and "called in more than 32 different ways" in gain.splits[0]


def test_two_packs_with_copies_of_one_function_each_have_their_globals_keyed(tmp_path, monkeypatch, gained):
    """Python counts their code objects as equal."""
    for name in ("first_pack", "second_pack"):
        (tmp_path / f"{name}.py").write_text("GAIN = 1.0\ndef scale(x):\n    return x * GAIN\n")
    monkeypatch.syspath_prepend(tmp_path)
    packs = [importlib.import_module(name) for name in ("first_pack", "second_pack")]

    class Both(nn.Module):
        def forward(self, x):
            import first_pack
            import second_pack

            return second_pack.scale(first_pack.scale(x).sin())

    compiled, x = compile_module(Both(), "aten"), torch.randn(4)
    results = [compiled(x)]
    for pack in packs:
        pack.GAIN = 2.0
        results.append(compiled(x))
        torch.testing.assert_close(results[-1], Both()(x))
        assert not results[-1].equal(results[-2])
    assert gained().calls["aten"] == 3
