"""The supervisor's decisions, with no process and no clock."""

from unittest.mock import Mock

import pytest

from trainer.schema.fault_tolerance import FaultToleranceSpec
from trainer.supervisor.policy import Action, Fault, FaultPolicy
from trainer.supervisor.watchdog import Watchdog
from trainer.supervisor.worker_pool import WorkerPool

KILL = Fault("kill", 7, rank=1, reason="was killed")


def policy(**settings):
    return FaultPolicy(FaultToleranceSpec(**settings))


def test_faults_of_one_group_are_one_recovery():
    strict = policy(max_recoveries=2)
    actions = [strict.decide(KILL, generation).action for generation in (1, None, 1, 1, 2)]

    assert actions == [Action.REGROUP] * 4 + [Action.SAVE_AND_FAIL]


def test_auto_allows_any_number_of_recoveries_that_get_further():
    patient = policy()
    for generation in range(1, 100):
        patient.note_progress("step", generation)
        assert patient.decide(KILL, generation).action is Action.REGROUP
    for generation in range(100, 104):
        patient.note_progress("step", 99)
        assert patient.decide(KILL, generation).action is Action.REGROUP

    assert patient.decide(KILL, 104).action is Action.SAVE_AND_FAIL


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [Action.REGROUP, Action.FAIL]),
        ({"skip_bad_batches": True}, [Action.REGROUP, Action.SKIP]),
        ({"rollback": False}, [Action.FAIL]),
        ({"rollback": False, "skip_bad_batches": True}, [Action.SKIP]),
    ],
)
def test_a_bad_step_is_replayed_once(settings, expected):
    rules = policy(**settings)

    assert [
        rules.decide(Fault("nonfinite", 7), n + 1).action for n in range(len(expected))
    ] == expected


def test_a_diverged_run_is_not_skipped_to_its_end():
    rules = policy(rollback=False, skip_bad_batches=True)
    actions = [rules.decide(Fault("nonfinite", step), step).action for step in range(1, 12)]

    assert actions == [Action.SKIP] * 10 + [Action.FAIL]


@pytest.fixture
def pool():
    """Three ranks and a spare, all waiting at time 0."""
    pool = WorkerPool(Mock(), per_host=3)
    pool.start_workers(pool.hosts[0], up_to=4, now=0)
    for worker, rank in zip(pool, [0, 1, 2, None], strict=True):
        worker.ready, worker.rank, worker.waiting, worker.activity = True, rank, True, None
    return pool


def watch(pool, seconds, silent=()):
    """The watchdog and the ranks that it blames, after heartbeats that show no progress."""
    watchdog = Watchdog(FaultToleranceSpec(hang_timeout="10s", slow_timeout="100s"), pool, 0)
    for quarter in range(4 * seconds + 1):
        for worker in pool:
            if worker.rank not in silent:
                worker.heard_at = quarter / 4
        stuck = watchdog.stuck_workers(quarter / 4)
    return watchdog, [worker.rank for worker, _ in stuck]


def test_a_spare_takes_the_empty_rank_and_survivors_keep_theirs(pool):
    first, second, third, spare = pool
    assert pool.assign_ranks(pool.available()) == [first, second, third]
    pool.kill(first)
    assert pool.assign_ranks(pool.available()) == [spare, second, third]
    pool.kill(spare)
    assert pool.assign_ranks(pool.available()) == [third, second]


@pytest.mark.parametrize(
    ("activity", "seconds", "blamed"),
    [(None, 9, []), (None, 11, [1]), ("saving", 99, []), ("saving", 101, [1])],
)
def test_only_the_rank_that_does_not_wait_is_stuck(pool, activity, seconds, blamed):
    pool.workers[1].waiting, pool.workers[1].activity = False, activity
    watchdog, stuck = watch(pool, seconds)

    assert stuck == blamed
    assert watchdog.link_failure(1) is None


def test_a_rank_that_fell_silent_while_waiting_is_stuck(pool):
    watchdog, stuck = watch(pool, 11, silent=[2])

    assert stuck == [2]
    assert watchdog.link_failure(1) is None


def test_when_all_wait_the_link_is_at_fault(pool):
    watchdog, stuck = watch(pool, 11)

    assert stuck == []
    assert "waited for each other" in watchdog.link_failure(1)


def test_a_break_that_no_death_explains_is_the_links(pool):
    watchdog, _ = watch(pool, 5)
    watchdog.note_break(1, "reset", now=4.9)
    assert watchdog.link_failure(1) is None
    watchdog.note_break(2, "reset", now=3)

    assert watchdog.link_failure(2) == "A connection between ranks broke: reset"
    assert watchdog.link_failure(3) is None


def test_nobody_is_blamed_for_the_supervisors_own_pause(pool):
    watchdog, _ = watch(pool, 1)

    assert watchdog.stuck_workers(now=500) == []
