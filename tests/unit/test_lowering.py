"""OneFlow's table and plans against torch, through real `nn.Graph`s."""

import functools
import importlib
import math
import operator
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import fx
from torch.utils import _pytree as pytree

import comfyui_slipstream
from comfyui_slipstream.modules.engines.interface import OutsideGuards
from comfyui_slipstream.modules.graph.program import Program
from tools import paths
from tools.weights import randomise

aten = torch.ops.aten
CASES, Draw = operator.itemgetter("CASES", "Draw")(runpy.run_path(str(Path(__file__).with_name("lowering_cases.py"))))
CALLS_PER_OPERATOR = int(os.environ.get("SLIPSTREAM_LOWERING_CALLS", "10"))


@pytest.fixture
def plans(oneflow):
    module = importlib.import_module("comfyui_slipstream.modules.engines.oneflow.plans")
    module.release()
    with torch.inference_mode():
        yield module
    module.release()


def find(name):
    if name.startswith("comfy_kitchen"):
        pytest.importorskip("comfy_kitchen")
    return functools.reduce(getattr, name.split("."), torch.ops)


def program_of(calls):
    """One program that makes all the calls, its inputs, and what torch gives. A final dict is keyword arguments."""
    graph, tensors, outputs, expected = fx.Graph(), [], [], []
    calls = [(op, *((given[:-1], given[-1]) if isinstance(given[-1], dict) else (given, {}))) for op, given in calls]

    def placeholder(tensor):
        tensors.append(tensor)
        node = graph.placeholder(f"input_{len(tensors)}")
        node.meta["val"] = tensor
        return node

    inputs = [pytree.tree_map_only(torch.Tensor, placeholder, tuple(args)) for _, args, _ in calls]
    for (op, args, kwargs), nodes in zip(calls, inputs, strict=True):
        result, node = op(*args, **kwargs), graph.call_function(op, nodes, kwargs)
        if isinstance(result, torch.Tensor):
            pieces = [(node, result)]
        else:
            pieces = [(graph.call_function(operator.getitem, (node, i)), piece) for i, piece in enumerate(result)]
        outputs += [piece for piece, _ in pieces]
        expected += [(-piece, (op, args, kwargs)) for _, piece in pieces]
    # Negated, because views alone are not worth a segment.
    graph.output([graph.call_function(aten.neg.default, (node,)) for node in outputs])
    return Program.from_graph(graph), tensors, expected


def check(plans, calls):
    """Gives the operators that ran in torch."""
    program, tensors, expected = program_of(calls)
    results = plans.PlannedProgram(program, lambda: None)(tensors)
    for result, (wanted, call) in zip(results, expected, strict=True):
        shown = pytree.tree_map_only(torch.Tensor, lambda x: f"{tuple(x.shape)} by {x.stride()}", call)
        explain = functools.partial("{}\n{}".format, shown)
        torch.testing.assert_close(result, wanted, rtol=1e-4, atol=2e-5, equal_nan=True, msg=explain)
    return plans.torch_operators()


def check_function(plans, function, *tensors):
    """Runs the operators that `function` calls, with no rewrites."""
    graph = fx.symbolic_trace(function).graph
    for node, tensor in zip(graph.nodes, tensors, strict=False):
        node.meta["val"] = tensor
    results = plans.PlannedProgram(Program.from_graph(graph), lambda: None)(tensors)
    torch.testing.assert_close(list(results), list(function(*tensors)))
    return plans.torch_operators()


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_every_entry_has_a_case(plans):
    assert {"::".join(name.split(".")[:2]) for name in CASES} == set(plans.lowering.LOWERINGS)


@pytest.mark.parametrize("name", CASES)
def test_an_entry_equals_torch(plans, name):
    draw = Draw(name)
    assert check(plans, [(find(name), CASES[name](draw)) for _ in range(CALLS_PER_OPERATOR)]) == set()


def test_long_attention_runs_in_blocks(plans, monkeypatch):
    monkeypatch.setattr(sys.modules[f"{plans.__package__}.layers"], "_MAX_SCORES", 50)
    given = noise(2, 2, 7, 4), noise(2, 2, 4, 4), noise(2, 2, 4, 3)
    masks = None, noise(7, 4), noise(2, 1, 1, 4)
    assert check(plans, [(aten.scaled_dot_product_attention.default, (*given, mask)) for mask in masks]) == set()


def test_values_at_the_edges(plans):
    x = torch.tensor([0.0, -0.0, 1e-30, -1e-30, 1.0, -1.0, 200.0, -200.0, 1e30, -1e30, math.inf, -math.inf, math.nan])
    unary = "neg exp tanh sigmoid sqrt rsqrt relu abs square reciprocal"
    calls = [(getattr(aten, name).default, (x,)) for name in unary.split()]
    calls += [(op, (x, other)) for op in (aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor) for other in (0, 1, x)]
    calls += [(aten.clamp.default, (x, *bounds)) for bounds in ((-1, 1), (None, 1), (-1, None))]
    calls += [(aten.gelu.default, (x[:10], {"approximate": kind})) for kind in ("none", "tanh")]
    check(plans, [*calls, (aten.silu.default, (x,)), (aten.softmax.int, (x[[0, 6, 11]], 0))])


def test_odd_shapes(plans):
    calls = [
        (aten.sum.dim_IntList, (noise(2, 3, 2, 3, 2, 3), [0, 2, 4])),
        (aten.mean.dim, (noise(2, 3, 2, 3, 2, 3), [1, 3, 5], True)),
        (aten.mul.Tensor, (noise(2, 1, 2, 1, 2, 1), noise(1, 3, 1, 3, 1, 3))),
        (aten.permute.default, (noise(2, 3, 2, 3, 2, 3), [5, 3, 1, 4, 2, 0])),
        (aten.cat.default, ([noise(2, 1)] * 130, 1)),
        (aten.repeat.default, (noise(2), [64])),
        (aten.constant_pad_nd.default, (noise(2), [])),
    ]
    assert check(plans, calls) == set()


def declined():
    x, image, heads = noise(3, 4), noise(1, 4, 3, 3), noise(1, 2, 3, 4)
    attention = aten.scaled_dot_product_attention.default
    return [
        (aten.add.Tensor, (x, math.inf)),
        (aten.add.Tensor, (x, True)),
        (aten.add.Tensor, (x, x.double())),
        (aten.add.Tensor, (x, x.long())),
        (aten.sub.Tensor, (2, x)),
        (aten.div.Tensor, (2, x)),
        (aten.div.Tensor_mode, (x, 2, {"rounding_mode": "floor"})),
        (aten.pow.Tensor_Scalar, (x, 3)),
        (aten.pow.Scalar, (2, x)),
        (aten.clamp.default, (x, 1, -1)),
        (aten.clamp.Tensor, (x, x.flip(0))),
        (aten.to.dtype, (x, torch.float16)),
        (aten.view.dtype, (x, torch.int32)),
        (aten.softmax.int, (x, 0, torch.float64)),
        (aten.sum.dim_IntList, (x, None, True)),
        (aten.mul.Tensor, (noise(*[2] * 7), 2)),
        (aten.repeat.default, (x, [1, 65])),
        (aten.repeat_interleave.self_int, (x, 2)),
        (aten.pad.default, (image, [1, 1, -1, 1], "reflect")),
        (aten.constant_pad_nd.default, (x, [-1, 2])),
        (aten.upsample_nearest2d.vec, (image, None, [2.3, 1.2])),
        (aten.upsample_nearest2d.default, (image, [6, 6], 3.0, 3.0)),
        (aten.linear.default, (x, noise(4))),
        (aten.linear.default, (noise(2, 3, 4), noise(5, 4), noise(3, 5))),
        (aten.matmul.default, (heads, noise(4, 2))),
        (aten.conv2d.default, (image, noise(4, 2, 1, 1), None, [1], [0], [1], 2)),
        (aten.conv2d.default, (image[0], noise(2, 4, 1, 1))),
        (aten.conv2d.padding, (image, noise(2, 4, 3, 3), None, [1], "same")),
        (attention, (heads, heads, heads, None, 0.0, True)),
        (attention, (heads, heads, heads, noise(3, 3) > 0)),
        (attention, (heads, heads[:, :1], heads[:, :1], {"enable_gqa": True})),
        (attention, (heads[0], heads[0], heads[0])),
    ]


def empty_or_scalar():
    x, empty, scalar = noise(3, 4), noise(0, 4), noise()
    return [
        (aten.mul.Tensor, (x, scalar)),
        (aten.exp.default, (scalar,)),
        (aten.exp.default, (empty,)),
        (aten.cat.default, ([x, empty],)),
        (aten.slice.Tensor, (x, 0, 2, 2)),
        (aten.split_with_sizes.default, (x, [0, 3])),
        (aten.select.int, (x[0], 0, 1)),
        (aten.sum.dim_IntList, (x, [0, 1])),
        (aten.mm.default, (empty.T, empty)),
    ]


def check_declined(plans, monkeypatch, calls):
    built, build = set(), plans.lowering.build
    monkeypatch.setattr(plans.lowering, "build", lambda node, *rest: built.add(node.target) or build(node, *rest))
    assert check(plans, [*calls, (aten.neg.default, (noise(2),))]) >= {str(op) for op, _ in calls}
    assert built == {aten.neg.default}


@pytest.mark.parametrize("calls", [declined, empty_or_scalar])
def test_calls_outside_a_condition_never_reach_oneflow(plans, monkeypatch, calls):
    check_declined(plans, monkeypatch, calls())


def test_a_rope_that_the_host_trims_or_broadcasts_runs_in_torch(plans, monkeypatch):
    rope, x = find("comfy_kitchen.apply_rope1.default"), noise(1, 2, 3, 4)
    check_declined(plans, monkeypatch, [(rope, (x, noise(1, 1, 5, 2, 2, 2))), (rope, (x, noise(1, 1, 3, 1, 2, 2)))])


def test_a_program_with_nothing_for_oneflow_is_handed_back(plans):
    with pytest.raises(OutsideGuards):
        check(plans, [(aten.exp.default, (noise(),))])


def test_a_missing_operator_runs_in_torch_between_segments(plans):
    def function(x):
        halves = aten.chunk.default(aten.exp.default(x), 2, 1)
        first = aten.cumsum.default(halves[0], 0)
        return first, aten.mul.Tensor(first, halves[1])

    assert check_function(plans, function, noise(3, 4)) == {"aten.cumsum.default"}


def test_outputs_share_no_memory(plans):
    graph = fx.symbolic_trace(lambda x: (aten.clone.default(x), aten.clone.default(x))).graph
    x = next(iter(graph.nodes)).meta["val"] = noise(3)
    runner = plans.PlannedProgram(Program.from_graph(graph), lambda: None)
    results = [*runner([x]), *runner([x + 1])]
    assert len({tensor.data_ptr() for tensor in (x, *results)}) == 5
    torch.testing.assert_close(results, [x, x, x + 1, x + 1])


def test_a_write_to_a_slice_reaches_later_readers_only(plans):
    def function(x):
        y = aten.exp.default(x)
        before, row = aten.sin.default(y), aten.select.int(y, 0, 1)
        aten.mul_.Tensor(aten.slice.Tensor(y, 1, 1, 3), aten.slice.Tensor(before, 1, 0, 2))
        return before, aten.cos.default(y), aten.neg.default(row)

    assert not check_function(plans, function, noise(3, 4)) & {"aten.sin.default", "aten.cos.default"}


def test_a_write_goes_through_a_view_that_depends_on_strides(plans):
    def function(x):
        y = aten.exp.default(aten.sin.default(aten.transpose.int(x, 0, 1)))
        flat = aten.reshape.default(aten.transpose.int(y, 0, 1), [-1])
        aten.zero_.default(aten.slice.Tensor(flat, 0, 2, 7))
        return (aten.cos.default(y),)

    assert "aten.sin.default" not in check_function(plans, function, noise(3, 4))


def test_the_cache_is_bounded_and_evicted_plans_rebuild(plans, monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 2)
    monkeypatch.setattr(plans, "_SPARE_MEMORY", 0)
    built = []
    runner = plans.PlannedProgram(program_of([(aten.exp.default, (noise(1),))])[0], lambda: built.append(size))
    for size in (1, 2, 1, 3, 1, 2):
        torch.testing.assert_close(runner([noise(size)])[0], -noise(size).exp())
    assert built == [1, 2, 3, 2]

    monkeypatch.setattr(plans, "_SPARE_MEMORY", math.inf)
    for size in (4, 2):
        runner([noise(size)])
    assert built[4:] == [4, 2]


def test_builds_stop_before_oneflow_runs_out_of_streams(plans, monkeypatch):
    check(plans, [(aten.exp.default, (noise(2),))])
    monkeypatch.setattr(plans, "MAX_BUILDS", 1)
    with pytest.raises(RuntimeError, match="until a restart"):
        check(plans, [(aten.exp.default, (noise(3),))])
    check(plans, [(aten.exp.default, (noise(2),))])


def test_changed_weights_take_effect_in_the_same_plan(plans, gained):
    module = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.LayerNorm(6), torch.nn.GELU(), torch.nn.Linear(6, 2))
    compiled, x = comfyui_slipstream.compile_module(module, engine="oneflow"), noise(3, 4)
    for seed in range(3):
        randomise(module, seed)
        module[0].weight.data = module[0].weight.data * 2
        torch.testing.assert_close(compiled(x), module(x))
        gain = gained()
        assert (gain.calls["oneflow"], gain.plans, gain.fallbacks) == (1, int(seed == 0), [])


IN_THREADS = """
import concurrent.futures, importlib, runpy, sys, torch
tests = runpy.run_path(sys.argv[1])
def work(size):
    plans = importlib.import_module("comfyui_slipstream.modules.engines.oneflow.plans")
    with torch.inference_mode():
        return tests["check"](plans, [(torch.ops.aten.exp.default, (torch.ones(size),))])
with concurrent.futures.ThreadPoolExecutor(2) as pool:
    print(list(pool.map(work, [2, 3, 2, 3])), work(2))
"""


def test_plans_work_from_threads_and_the_process_exits_cleanly(oneflow, tmp_path):
    script = f"import runpy; runpy.run_path({str(paths.PACK / 'tests/conftest.py')!r})\n{IN_THREADS}"
    done = subprocess.run(
        [sys.executable, "-c", script, __file__], cwd=tmp_path, capture_output=True, text=True, timeout=180
    )
    assert (done.returncode, done.stdout.count("set()")) == (0, 5), done.stderr
