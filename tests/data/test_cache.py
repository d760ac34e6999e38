"""The cache of prepared data."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from trainer.data import cache
from trainer.errors import InputError

VALUES = np.arange(24, dtype=np.float32).reshape(6, 4)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAIN_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "IN_MEMORY_BYTES", 0)
    return tmp_path / "data"


def store(made, identity="a", pause=0):
    def blocks():
        made.append(identity)
        yield VALUES[:4]
        time.sleep(pause)
        yield VALUES[4:]

    stored = cache.store(VALUES.shape, VALUES.dtype, blocks(), lambda: identity)
    assert np.array_equal(stored.array, VALUES)
    return stored


def test_runs_at_once_prepare_once():
    made = []
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda identity: store(made, identity, pause=0.2), "aab"))
    assert sorted(made) == ["a", "b"]


def test_a_damaged_entry_is_made_again(folder):
    made = []
    store(made)
    for damage in (bytes(VALUES.nbytes), b"short"):
        (entry,) = folder.glob("*.bin")
        entry.write_bytes(damage)
        store(made)
    assert len(made) == 3


def test_a_kill_in_mid_write_leaves_no_entry_and_no_lock(folder):
    script = """
import os, numpy
from trainer.data import cache
def blocks():
    yield numpy.zeros((4, 4), "float32")
    os.kill(os.getpid(), 9)
cache.store((6, 4), "float32", blocks(), lambda: "a", source_bytes=2**40)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    assert list(folder.glob("*.partial")) and not list(folder.glob("*.bin"))
    store([])
    assert not list(folder.glob("*.partial"))


def test_only_entries_long_unused_are_removed(folder):
    made = []
    mapped = [store(made, identity) for identity in "ab"]
    for entry in folder.glob("*.bin"):
        os.utime(entry, (0, 0))
    for identity in "acab":
        store(made, identity)
    assert made == ["a", "b", "c", "b"]
    assert np.array_equal(mapped[1].array, VALUES)


def test_lack_of_room_is_told_before_any_work(folder):
    size = 2 * shutil.disk_usage(folder.parent).total
    blocks = (pytest.fail("drawn") for _ in range(1))
    with pytest.raises(InputError, match=r"TRAIN_CACHE: .* are free"):
        cache.store((size,), np.uint8, blocks, lambda: "a")
