"""The named families give stock's result and run almost wholly compiled. `run.py coverage` sweeps the rest."""

import functools

import pytest

from tools.architectures import ARCHITECTURES
from tools.coverage import measure

NAMED = [name for name, entry in ARCHITECTURES.items() if entry.is_named]
PATCHED = [name for name, entry in ARCHITECTURES.items() if entry.patch]


@functools.cache
def coverage(name, is_patched=False):
    return measure(ARCHITECTURES[name], is_patched)


def assert_matches_stock(found):
    assert all(error <= 1e-4 for error in found.errors), found.errors
    assert found.first.compiled_calls > 0 and found.resized.compiled_calls > 0
    assert not found.fallbacks


@pytest.mark.parametrize("name", [*NAMED, "ltxv", "wan_vae_decode"])
def test_matches_stock_at_both_sizes(name):
    assert_matches_stock(coverage(name))


@pytest.mark.parametrize("name", NAMED)
def test_named_family_runs_compiled(name):
    assert coverage(name).share >= 0.95, coverage(name).splits


@pytest.mark.parametrize("name", NAMED)
def test_named_family_needs_no_capture_for_a_new_size(name):
    assert coverage(name).resized.compiles == 0


@pytest.mark.parametrize("name", [name for name in NAMED if name != "t2i_adapter"])  # It runs once a run anyway.
def test_named_family_is_replayed(name):
    assert coverage(name).not_replayed is None


@pytest.mark.parametrize("name", PATCHED)
def test_patched_family_matches_stock_and_runs_mostly_compiled(name):
    found = coverage(name, is_patched=True)
    assert_matches_stock(found)
    assert found.share >= 0.85, found.splits
