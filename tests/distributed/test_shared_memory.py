"""Sums through shared memory. The tests of faults kill and stop real workers that use it."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from trainer.distributed.group import Group, GroupBrokenError
from trainer.distributed.shared_memory import SharedMemoryPair
from trainer.process.heartbeat import Heartbeat

SIZE = 1001


class Threaded(Group):
    size = 2

    def __init__(self, rank, table, barrier):
        self.rank, self._table, self._barrier = rank, table, barrier

    def gather(self, tensor):
        self._table[self.rank] = tensor
        self._barrier.wait(30)
        stacked = torch.stack(self._table)
        self._barrier.wait(30)
        return stacked


def on_both(function):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, range(2)))


def form():
    meeting = [None, None], threading.Barrier(2)
    groups, heartbeats = [Threaded(rank, *meeting) for rank in range(2)], [Heartbeat(), Heartbeat()]
    return (
        on_both(lambda rank: SharedMemoryPair.form(groups[rank], heartbeats[rank], SIZE)),
        groups,
        heartbeats,
    )


def test_both_get_every_sum_and_leave_nothing_open():
    descriptors = set(Path("/proc/self/fd").iterdir())
    pairs, *_ = form()
    terms = np.random.default_rng(0).standard_normal((2, 300, SIZE), np.float32)
    terms[:, 5, 5] = np.inf, -np.inf
    sums = terms.copy()
    on_both(lambda rank: [pairs[rank].sum(row) for row in sums[rank]])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(sums, [terms[0] + terms[1]] * 2)
    pairs.clear()
    assert set(Path("/proc/self/fd").iterdir()) <= descriptors


@pytest.mark.parametrize("ending", ["is gone", "interrupted"])
def test_a_wait_shows_in_the_heartbeat_and_ends_with_the_group(ending):
    pairs, groups, heartbeats = form()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(pairs[0].sum, np.zeros(SIZE, np.float32))
        while not (heartbeats[0].waiting or waiting.done()):
            os.sched_yield()
        pairs.pop() if ending == "is gone" else groups[0].interrupt()
        with pytest.raises(GroupBrokenError, match=ending):
            waiting.result(30)


@pytest.mark.parametrize("call", ["memfd_create", "open"])
def test_if_one_is_refused_neither_uses_it(monkeypatch, call):
    real, refusals = getattr(os, call), [PermissionError()]

    def refuse_once(*arguments):
        try:
            raise refusals.pop()
        except IndexError:
            return real(*arguments)

    monkeypatch.setattr(os, call, refuse_once)
    assert form()[0] == [None, None]
