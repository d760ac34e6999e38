"""Who runs beside whom, and with how many threads."""

import itertools
import os
from functools import partial

import pytest

from trainer.config.library import Library
from trainer.process.signals import Signals
from trainer.sweep.checking import PointChecker
from trainer.sweep.composing import compose_point
from trainer.sweep.point import Point
from trainer.sweep.pool import VISIBLE_GPUS, Capacity, Job, Pool


def most_at_once(capacity, jobs, work=lambda index: 0):
    """The most jobs that were running together, and each one's exit status."""
    changes, statuses = [], {}

    def on_exit(index, status):
        changes.append(-1)
        statuses[index] = status

    Pool(capacity, Signals()).run(
        Job(partial(work, index), *needs, partial(changes.append, 1), partial(on_exit, index))
        for index, needs in enumerate(jobs)
    )
    return max(itertools.accumulate(changes)), [statuses[index] for index in range(len(jobs))]


@pytest.mark.parametrize(
    ("capacity", "needs", "most"),
    [
        (Capacity(3), (1, 0), 3),
        (Capacity(5), (2, 0), 2),
        (Capacity(2), (3, 0), 1),
        (Capacity(8, jobs=2), (1, 0), 2),
        (Capacity(8, gpus=("0", "1", "2")), (1, 2), 1),
    ],
)
def test_as_many_as_fit(capacity, needs, most):
    assert most_at_once(capacity, [needs] * 4) == (most, [0] * 4)


def test_each_job_sees_its_own_of_the_visible_gpus(monkeypatch):
    monkeypatch.setenv(VISIBLE_GPUS, "5,7")
    capacity = Capacity(8, Capacity.here(gpu_count=2, jobs=None).gpus)
    seen = most_at_once(capacity, [(1, 1)] * 2, lambda index: int(os.environ[VISIBLE_GPUS]))
    assert seen == (2, [5, 7])


def test_a_crash_ends_only_its_own_job():
    def work(index):
        return os.kill(os.getpid(), 9) if index == 0 else 1 // (index - 1) + 2

    assert most_at_once(Capacity(1), [(1, 0)] * 3, work) == (1, [-9, 1, 3])


@pytest.mark.parametrize(
    ("points", "jobs", "word", "threads", "cores"),
    [
        (1, None, "threads=auto", 8, 8),
        (3, None, "threads=auto", 2, 2),
        (100, None, "threads=auto", 1, 1),
        (100, 2, "threads=auto", 4, 4),
        (2, None, "parallel.workers=2", 2, 4),
        (100, None, "threads=3", 3, 3),
    ],
)
def test_auto_threads_are_a_share_of_the_cores(
    tmp_path, monkeypatch, points, jobs, word, threads, cores
):
    monkeypatch.setattr("trainer.builder.autos._threads", lambda plan: 8)
    point = Point((), ("+experiment=digits", "device=cpu", word))
    needs = PointChecker(Capacity(8, jobs=jobs), points).check(
        compose_point(point, Library(tmp_path), None)
    )
    assert (needs.words[-1], needs.cores) == (f"threads={threads}", cores)
