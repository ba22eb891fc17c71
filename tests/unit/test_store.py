import errno
import os
import threading
import unittest

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfyui_slipstream.modules.store import Store

KEY, OTHER, THIRD = "a" * 32, "b" * 32, "c" * 32
ROOM = 1 << 20
FILES = {"one": b"first" * 50, "two": b""}


@given(st.integers(0, 10_000), st.booleans())
def test_a_damaged_entry_reads_as_absent(tmp_path, position, truncate):
    store, path = Store(tmp_path, ROOM), tmp_path / f"{KEY}.slip"
    store.write(KEY, FILES)
    assert store.read(KEY) == FILES
    content = bytearray(path.read_bytes())
    position %= len(content)
    content[position] ^= 1
    path.write_bytes(content[:position] if truncate else content)
    assert store.read(KEY) is None


def test_an_entry_under_another_name_reads_as_absent(tmp_path):
    Store(tmp_path, ROOM).write(KEY, FILES)
    (tmp_path / f"{KEY}.slip").rename(tmp_path / f"{OTHER}.slip")
    assert Store(tmp_path, ROOM).read(OTHER) is None


def test_the_least_recently_used_entry_goes_and_other_files_stay(tmp_path):
    store, foreign = Store(tmp_path, max_bytes=2500), tmp_path / "holiday.slip"
    foreign.write_bytes(bytes(5000))
    for age, key in enumerate((KEY, OTHER)):
        store.write(key, {"noise": os.urandom(1000)})
        os.utime(tmp_path / f"{key}.slip", (age, age))
    store.read(KEY)
    store.write(THIRD, {"noise": os.urandom(1000)})
    assert [store.read(key) is not None for key in (KEY, OTHER, THIRD)] == [True, False, True]
    assert foreign.exists()


def test_an_unusable_folder_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    store = Store(tmp_path / "file/cache", ROOM)
    with unittest.TestCase().assertLogs("slipstream") as logs:
        for key in (KEY, OTHER):
            with store.claim(KEY, 60):
                store.write(key, FILES)
    assert store.read(KEY) is None
    assert len(logs.output) == 1 and "SLIPSTREAM_CACHE_DIR" in logs.output[0]


def test_locked_updates_from_many_stores_are_all_kept(tmp_path):
    def append(name):
        store = Store(tmp_path, ROOM)
        with store.claim(KEY, 60):
            store.write(KEY, {**(store.read(KEY) or {}), name: b""})

    threads = [threading.Thread(target=append, args=[str(index)]) for index in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(Store(tmp_path, ROOM).read(KEY)) == 8


def test_a_full_disk_leaves_the_old_entry_and_no_litter(tmp_path):
    resource = pytest.importorskip("resource")
    store, limits = Store(tmp_path, ROOM), resource.getrlimit(resource.RLIMIT_FSIZE)
    store.write(KEY, FILES)
    with unittest.TestCase().assertLogs("slipstream") as logs:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            store.write(KEY, {"noise": os.urandom(5000)})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.strerror(errno.EFBIG) in logs.output[0]
    assert store.read(KEY) == FILES and [path.name for path in tmp_path.iterdir()] == [f"{KEY}.slip"]


def test_waiting_for_a_claim_can_be_cancelled(tmp_path):
    def cancel():
        polls.append(None)
        if len(polls) > 1:
            raise KeyboardInterrupt

    polls = []
    with Store(tmp_path, ROOM).claim(KEY, 60), pytest.raises(KeyboardInterrupt):
        Store(tmp_path, ROOM).claim(KEY, 60, cancel).__enter__()
