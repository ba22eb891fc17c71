"""`compile_module` gives what plain torch gives, on every engine."""

import copy
import threading

import pytest
import torch
from torch import nn

from comfyui_slipstream import compile_module


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, x, prob=0.0):
        keep = torch.zeros(x.shape[0]).uniform_(0, 1) < prob
        return torch.where(keep[:, None, None, None], self.conv(x), x * 2)


def test_noise_is_fresh_and_follows_the_seed(engine, gained):
    module, x = Dropping(), torch.randn(16, 3, 4, 4)
    compiled = compile_module(module, engine)

    def draws(function):
        torch.manual_seed(5)
        return [function(x, prob=prob) for prob in (1, 0, 0.5, 0.5, 0.5)] + [torch.rand(3)]

    ours = draws(compiled)
    torch.testing.assert_close(ours, draws(module))
    assert not torch.allclose(ours[2], ours[3])
    assert gained().calls[engine] == 5


class Loss(nn.Module):
    def forward(self, a, b):
        return ((a - b) ** 2 * b).sum().mean(-1), None, a * 2 + b


def test_scalar_empty_strided_and_aliased_inputs(engine, gained):
    module, base = Loss(), torch.randn(6, 6)
    compiled = compile_module(module, engine)
    pairs = [
        (base, base + 1),
        (base.t(), base),
        (base[::2, 1:4], base[:1, :3].expand(3, 3)),
        (base, base),
        (torch.randn(0, 6), torch.randn(0, 6)),
        (base[0, 0], base[1, 1]),
    ]
    for pair in pairs:
        torch.testing.assert_close(compiled(*pair), module(*pair))
    gain = gained()
    assert gain.compiled_calls == len(pairs) and gain.calls[engine] >= 4


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, other):
        x += self.linear(x)
        return x, other * 2


def test_a_write_to_an_argument_reaches_the_caller(engine, gained):
    module = Accumulating()
    compiled = compile_module(module, engine)
    for arguments in [lambda x: (x, x + 1)] * 2 + [lambda x: (x, x[1:]), lambda x: (x.t(), x + 1)]:
        ours = torch.randn(4, 4)
        stocks = ours.clone()
        given = arguments(ours)
        result = compiled(*given)
        torch.testing.assert_close([result, ours], [module(*arguments(stocks)), stocks])
        assert result[0] is given[0]
    assert gained().calls[engine] >= 2


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        if not hasattr(self, "gain"):
            self.gain = nn.Parameter(torch.full((4,), 3.0))
        return self.inner(x) * self.gain, None


def test_a_forward_that_creates_a_parameter(engine, gained):
    module, x = Growing(), torch.randn(2, 4)
    compiled, plain = compile_module(module, engine), copy.deepcopy(module)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), plain(x))
    assert list(compiled.state_dict()) == list(plain.state_dict())
    assert gained().calls[engine] == 2


def test_the_result_behaves_as_the_module_does(gained):
    module, x = Growing(), torch.randn(2, 4)
    module(x)
    compiled = compile_module(compile_module(module, "aten"), "aten")
    assert isinstance(compiled, Growing) and compiled.inner is module.inner
    compiled.load_state_dict({name: value + 1 for name, value in module.state_dict().items()})
    expected = module(x)
    assert gained().compiled_calls == 0, "the original must stay plain"
    for call in (compiled, compiled.forward, copy.deepcopy(compiled), nn.Sequential(compiled)):
        torch.testing.assert_close(call(x), expected)
    assert gained().calls["aten"] == 4


def test_training_runs_as_stock(gained):
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    plain, x = copy.deepcopy(module), torch.randn(5, 4)
    compiled = compile_module(module, "aten")
    for network in (compiled, plain):
        network(x)
        with torch.enable_grad():
            (network(x) * x).sum().backward()
    torch.testing.assert_close([module[0].weight.grad, module.state_dict()], [plain[0].weight.grad, plain.state_dict()])
    assert any("gradients are on" in split for split in gained().splits)


def test_threads_share_one_module(engine, gained):
    module = nn.Sequential(nn.Linear(9, 9), nn.Tanh())
    compiled, inputs, results = compile_module(module, engine), torch.randn(4, 20, 3, 9), {}

    def work(index):
        with torch.inference_mode():
            results[index] = torch.stack([compiled(x) for x in inputs[index]])

    threads = [threading.Thread(target=work, args=[index], daemon=True) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(torch.stack([results[index] for index in range(4)]), module(inputs))
    assert gained().calls[engine] == 80


@torch.library.custom_op("only_in_this_process::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)


class Tripling(nn.Module):
    def forward(self, x):
        return triple(x + 1).tanh()


def test_an_operator_that_the_worker_cannot_import(engine, gained):
    x = torch.randn(3, 4)
    torch.testing.assert_close(compile_module(Tripling(), engine)(x), Tripling()(x))
    assert gained().calls["aten"] == 1


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"needs a torch\.nn\.Module, not str"):
        compile_module("model.safetensors")
    with pytest.raises(ValueError, match=r"Unknown engine 'tensorrt'\. Choose one of: auto, oneflow, inductor, aten"):
        compile_module(nn.Identity(), "tensorrt")
