"""The first-use check, strict mode and a damaged cache."""

import shutil
import zipfile

import pytest
import torch
from torch import nn

from comfyui_slipstream import compile_module
from comfyui_slipstream.modules.engines import ENGINES
from comfyui_slipstream.modules.runtime import check
from comfyui_slipstream.modules.runtime.executable import Executable
from comfyui_slipstream.modules.runtime.library import library_in
from comfyui_slipstream.modules.runtime.run import Fallback


class TwoFaced(nn.Module):
    """Computes something else while it is traced, which only a comparison with stock can show."""

    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x * (self.gain if torch.compiler.is_compiling() else 1.0)


class Untraceable(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.numpy() * 2)


def test_a_wrong_graph_is_dropped_and_reported(monkeypatch, gained):
    monkeypatch.delenv("SLIPSTREAM_STRICT")
    compiled, x = compile_module(TwoFaced(1.001), "aten"), torch.randn(5)
    assert all(compiled(x).equal(x) for _ in range(2))
    gain = gained()
    assert (gain.calls["eager"], gain.compiled_calls) == (2, 0)
    assert gain.fallbacks == [
        "TwoFaced: aten failed the first-use check: its result is off by 1.0e-03, and 1e-04 is allowed"
    ]


@pytest.mark.parametrize("module", [TwoFaced(2.0), Untraceable()])
def test_strict_mode_raises_at_every_call(module):
    compiled = compile_module(module, "aten")
    for _ in range(2):
        with pytest.raises(Fallback, match="SLIPSTREAM_STRICT"):
            compiled(torch.randn(5))


def test_the_models_own_error_comes_through_and_spoils_nothing(gained):
    module = nn.Linear(7, 3)
    with pytest.raises(RuntimeError) as stock:
        module(torch.randn(2, 5))
    compiled = compile_module(module, "aten")
    with pytest.raises(RuntimeError) as ours:
        compiled(torch.randn(2, 5))
    assert str(ours.value) == str(stock.value)
    compiled(torch.randn(2, 7))
    assert gained().calls["aten"] == 1


def test_finite_noise_and_misplaced_infinities_fail_the_check():
    stock = torch.tensor([1.0, float("inf"), 2.0])
    assert check.difference(stock.clone(), stock, [], "exact") is None
    for wrong in ([1.0, float("inf"), 2.1], [1.0, 5.0, 2.0], [float("nan"), float("inf"), 2.0]):
        assert "off by" in check.difference(torch.tensor(wrong), stock, [], "exact")


def test_a_race_is_lost_only_by_losing_every_round():
    lost, won = check.Race(1.0), check.Race(1.0)
    while lost.is_open:
        lost.record(2.0)
    for seconds in (2.0, 2.0, 0.9, 2.0):
        won.record(seconds)
    assert lost.is_lost and not won.is_lost and not won.is_open


def test_auto_leaves_a_block_that_lost_its_race_wholly_to_stock(monkeypatch, gained):
    monkeypatch.setattr(check, "_TIMER_NOISE_SECONDS", -1e9)  # Every timing loses.
    module, x = nn.Sequential(nn.Linear(11, 11)), torch.randn(2, 11)
    monkeypatch.setattr(Executable, "select", lambda *_: "aten")  # Keeps trials out of this test.
    compiled = compile_module(module)
    for _ in range(6):
        torch.testing.assert_close(compiled(x), module(x))
    gain = gained()
    assert (gain.calls["aten"], gain.calls["eager"], gain.compiles) == (4, 2, 1)
    assert gain.splits == ["Sequential: it is no faster compiled at this size"]


def test_the_cache_holds_no_weights_or_inputs_and_rebuilds_what_is_damaged(tmp_path, monkeypatch, gained):
    module, x = nn.Sequential(nn.Linear(300, 300), nn.Tanh()), torch.randn(300, 300)

    def compiles_in(folder):
        """A new folder has nothing in memory, as a new process has not."""
        monkeypatch.setenv("SLIPSTREAM_CACHE_DIR", str(folder))
        torch.testing.assert_close(compile_module(module, "aten")(x), module(x))
        gain = gained()
        assert gain.calls["aten"] == 1
        return gain.compiles

    assert compiles_in(tmp_path / "first") == 1
    entries = list((tmp_path / "first").glob("*.slip"))
    assert sum(member.file_size for entry in entries for member in zipfile.ZipFile(entry).infolist()) < 5000
    assert compiles_in(shutil.copytree(tmp_path / "first", tmp_path / "whole")) == 0
    for entry in entries:
        damaged = shutil.copytree(tmp_path / "first", tmp_path / entry.stem)
        (damaged / entry.name).write_bytes(entry.read_bytes()[:-9])
        assert compiles_in(damaged) == 1


@pytest.mark.parametrize("is_writable", [True, False])
def test_code_built_for_a_trial_stays_in_memory_only_if_the_cache_refuses_it(
    monkeypatch, tmp_path, gained, inductor, is_writable
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SLIPSTREAM_CACHE_DIR", str(tmp_path / ("cache" if is_writable else "file/cache")))
    monkeypatch.setattr(ENGINES["oneflow"], "missing", lambda device_type: "It would only slow the trial.")
    layer, x = nn.SiLU(), torch.randn(4, 8)
    compile_module(layer)(x)
    (executable,) = library_in(None)._executables.values()
    assert all(job.done.wait(300) for job in executable.jobs.values())
    assert set(executable._seconds) == {"aten", "inductor"}
    assert ("inductor" in executable._files) != is_writable

    library_in(None).store.clear()
    gained()
    assert torch.allclose(compile_module(layer, "inductor", first_run="wait")(x), layer(x))
    gain = gained()
    assert gain.calls["inductor"] == 1 and gain.compiles == is_writable
