"""Naming a slow rank, and no other."""

import random
import signal
import time

import psutil
import pytest

from tests import support
from tests.injection import Run, Trap, freeze
from trainer.callbacks.cluster_monitor.monitor import ClusterMonitor
from trainer.console.screen import Screen
from trainer.schema.callbacks.monitors import ClusterMonitorSpec
from trainer.state import Lap

ENDLESS = ("steps=1000000", "eval_every=1000000", "fault_tolerance.spares=0")
QUICK = ("callbacks.cluster_monitor.threshold=3", "callbacks.cluster_monitor.patience=0.6s")


def pid_of(run, rank):
    return run.until(lambda: run.ranks().get(rank))


def stop(run):
    psutil.Process(run.pid).terminate()
    run.finish(128 + signal.SIGTERM)


def test_a_rank_that_is_throttled_from_outside_is_named(tmp_path):
    with Run(tmp_path / "run", *ENDLESS, *QUICK, "parallel.workers=3", "sink.size=4") as run:
        victim = psutil.Process(pid_of(run, 2))

        def throttle():
            victim.suspend()
            time.sleep(0.2)
            victim.resume()
            return run.events("straggler")

        run.until(throttle)
        stop(run)
    [event] = run.events("straggler")
    assert (event["rank"], event["host"]) == (2, run.events("worker_started")[0]["host"])
    assert event["message"] in run.output and not run.faults()
    assert support.summary(run.dir)["cluster"]["stragglers"] == [2]


def test_a_rank_that_is_only_ever_stopped_while_it_waits_is_named(tmp_path):
    trap = Trap(
        "trainer.distributed.shared_memory:SharedMemoryPair._await_other",
        freeze,
        rank=1,
        step=2,
        times=200,
    )
    words = *ENDLESS, *QUICK, "steps=200", "parallel.workers=2", "sink.size=1"
    with Run(tmp_path / "run", *words, traps=[trap]) as run:
        victim = psutil.Process(pid_of(run, 1))

        def release():
            if victim.status() == psutil.STATUS_STOPPED:
                time.sleep(0.2)
                victim.resume()
            return run.events("straggler")

        [event] = run.until(release)
    assert event["rank"] == 1 and "paused" in event["message"]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 3])
def test_by_default_even_ranks_pass_and_one_at_half_speed_is_named(tmp_path, workers):
    words = *ENDLESS, f"parallel.workers={workers}", "callbacks.cluster_monitor={}"
    with Run(tmp_path / "run", *words) as run:
        victim = psutil.Process(pid_of(run, 1))
        time.sleep(30)
        assert not run.events("straggler")

        def throttle():
            for act in (victim.suspend, victim.resume):
                act()
                time.sleep(0.05)
            return run.events("straggler")

        began = time.time()
        [event] = run.until(throttle)
    print(f"named after {event['time'] - began:.1f} s: {event['message']}")
    assert event["rank"] == 1


def named(sinks, stages=1):
    """Each sink is every rank's seconds of computing; they all wait for the slowest."""
    events = []
    monitor = ClusterMonitor(
        ClusterMonitorSpec(), stages, Screen(), None, lambda _, **fields: events.append(fields)
    )
    for rank in range(len(sinks[0])):
        monitor.on_event({"event": "worker_started", "rank": rank, "pid": rank, "host": "here"})
    for step, sink in enumerate(sinks, start=1):
        for rank, seconds in enumerate(sink):
            monitor.on_rank_lap(rank, Lap(step, 1, 1, 0.0, max(sink), 0.0, max(sink) - seconds))
            note = {"step": step, "began": 0.0, "paused": 0.0, "ranks": len(sink)}
            monitor.on_note(rank, "cluster_monitor", note)
    return [event["rank"] for event in events]


@pytest.mark.parametrize("seed", range(8))
def test_noise_names_nobody_and_hides_nobody(seed):
    chance = random.Random(seed)
    ranks = chance.choice([2, 3, 4, 8])

    def seconds():
        hiccup = chance.uniform(0, 30) if chance.random() < 0.003 else 0
        return 0.1 * chance.lognormvariate(0, 0.4) + hiccup

    even = [[seconds() for _ in range(ranks)] for _ in range(500)]
    assert named(even) == []
    slow = chance.randrange(ranks)
    uneven = [[s * (3 if rank == slow else 1) for rank, s in enumerate(sink)] for sink in even]
    assert set(named(uneven)) == {slow}


def test_a_straggler_is_named_once_and_one_that_comes_and_goes_ever_more_rarely():
    assert named([[0.1, 0.4]] * 1000) == [1]
    assert 2 <= len(named(([[0.1, 0.4]] * 50 + [[0.1, 0.1]] * 250) * 10)) <= 4


def test_a_rank_is_held_against_its_own_stage():
    assert named([[0.1, 0.1, 0.4, 0.4]] * 100, stages=2) == []
    assert named([[0.1, 0.3, 0.4, 0.4]] * 100, stages=2) == [1]
