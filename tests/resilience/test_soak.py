"""Kills at random moments. `TRAIN_SOAK_KILLS=100` is the full form."""

import contextlib
import os
import random
import time

import psutil

from tests.injection import Run, assert_identical

KILLS = int(os.environ.get("TRAIN_SOAK_KILLS", "10"))
SEED = int(os.environ.get("TRAIN_SOAK_SEED", "0"))
STEPS_APART = 50
SOAKED = ("parallel.workers=3", "sink.compile=true", f"steps={STEPS_APART * KILLS + 300}")
SAVING = ("checkpoint.every=50", "checkpoint.background=process")


def holdings(pid):
    process = psutil.Process(pid)
    return process.num_fds(), process.num_threads()


def test_random_kills_change_no_bit_and_leak_nothing(folder, undisturbed):
    chance = random.Random(SEED)
    with Run(folder, *SOAKED, *SAVING, leash=0) as run:
        run.spare()
        run.reach(1)
        # Rank 2 is spared, so that whatever a regroup leaks piles up in it.
        witnesses = [run.pid, run.ranks()[2]]
        before = [holdings(pid) for pid in witnesses]
        for kill in range(1, KILLS + 1):
            run.reach(kill * STEPS_APART)
            time.sleep(chance.uniform(0, 0.02))
            run.strike(run.ranks()[chance.randrange(2)])
        run.spare()

        def nothing_is_left_over():
            with contextlib.suppress(psutil.NoSuchProcess):
                children = psutil.Process(run.pid).children()
                running = [child.status() != psutil.STATUS_ZOMBIE for child in children]
                return running == [True] * 4 and all(
                    now <= then + 2
                    for pid, held in zip(witnesses, before, strict=True)
                    for now, then in zip(holdings(pid), held, strict=True)
                )

        run.until(nothing_is_left_over)
        run.finish()

    assert [kind for kind, _ in run.faults()] == ["kill"] * KILLS
    assert max(row["steps_lost"] for row in run.events("recovered")) <= 1
    assert_identical(folder, undisturbed(*SOAKED))
