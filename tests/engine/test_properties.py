"""Seeded random cases for the engine's small parts, each against a naive account of it."""

import itertools
import random

import numpy as np
import pytest

from trainer.distributed.group import Group
from trainer.engine.alarms import Alarm, Alarms
from trainer.engine.metrics_log import MetricsLog
from trainer.engine.order import PADDING, Division, batch_of, plan_passes
from trainer.engine.timeline import Timeline
from trainer.schema.interval import Interval
from trainer.state import Progress

EPOCHS = 3


def cases(count):
    return map(random.Random, range(count))


def any_timeline(rng):
    examples = rng.randint(1, 60)
    return Timeline(examples, rng.randint(1, examples), Interval(EPOCHS, "epochs"))


def any_interval(rng):
    return rng.choice([Interval(rng.randint(1, 9), "steps"), Interval(rng.randint(1, 2), "epochs")])


def test_a_timeline_agrees_with_counting_even_after_a_new_batch_size():
    for rng in cases(300):
        before = any_timeline(rng)
        examples, origin = before.examples, rng.randrange(before.last_step)
        after = Timeline(examples, rng.randint(1, examples), before.length)
        after = after.from_here(origin, before.position(origin))
        positions = [0]
        while positions[-1] < EPOCHS * examples:
            size = (before if len(positions) <= origin else after).batch_size
            positions.append(positions[-1] + min(size, examples - positions[-1] % examples))
        steps = range(origin, len(positions))

        assert after.last_step == steps[-1]
        assert [after.position(step) for step in steps] == positions[origin:]
        assert all(after.epoch(s) == positions[s - 1] // examples + 1 for s in steps[1:])
        every = any_interval(rng)
        counts = range(steps.stop) if every.unit == "steps" else np.divide(positions, examples)
        due = [step for step in steps[1:] if counts[step] % every.amount == 0]
        assert [step for step in steps[1:] if after.is_due(every, step)] == due
        assert [after.next_due(every, step) for step in [origin, *due][:-1]] == due


def test_any_division_gives_each_example_once_an_epoch_and_with_the_same_key():
    for rng in cases(150):
        timeline, seed, ranks = any_timeline(rng), rng.getrandbits(63), rng.randint(1, 5)
        size, steps = timeline.batch_size, range(1, timeline.last_step + 1)
        micro = rng.choice([None, rng.randint(1, size)])
        division = Division.of(size, micro, ranks, fixed=rng.random() < 0.5)
        plans = [plan_passes(seed, timeline, division, rank, steps) for rank in range(ranks)]
        rows, keys = (np.hstack([p[i].reshape(len(steps), -1) for p in plans]) for i in (0, 1))
        real = keys != PADDING

        for epoch in rows[real].reshape(EPOCHS, -1):
            assert sorted(epoch) == [*range(timeline.examples)]
        _, keys_alone = plan_passes(seed, timeline, Division(size, size), 0, steps)
        assert np.array_equal(keys[real], keys_alone[keys_alone != PADDING])
        step = rng.choice(steps)
        assert np.array_equal(rows[step - 1][real[step - 1]], batch_of(seed, timeline, step))
        assert set(rows[step - 1]) == set(batch_of(seed, timeline, step)), "padding is foreign"


def test_a_plan_does_not_depend_on_where_it_starts():
    for rng in cases(100):
        timeline = any_timeline(rng)
        division, end = Division(timeline.batch_size, timeline.batch_size), timeline.last_step + 1
        done = rng.randrange(timeline.last_step)
        resumed = timeline.from_here(done, timeline.position(done))
        whole = plan_passes(7, timeline, division, 0, range(1, end))
        rest = plan_passes(7, resumed, division, 0, range(done + 1, end))
        assert all(np.array_equal(a[done:], b) for a, b in zip(whole, rest, strict=True))


def test_shuffles_are_uniform_over_epochs_and_seeds():
    timeline = Timeline(4, 4, Interval(1, "epochs"))
    for orders in (
        [tuple(batch_of(0, timeline, epoch)) for epoch in range(1, 2401)],
        [tuple(batch_of(seed, timeline, 1)) for seed in range(2400)],
    ):
        counts = np.array([orders.count(order) for order in itertools.permutations(range(4))])
        assert ((counts - 100) ** 2 / 100).sum() < 50  # chi-squared: 23 degrees, p = 0.001


def test_logged_losses_are_weighted_means_wherever_sinks_are_cut():
    for rng in cases(200):
        timeline, every = any_timeline(rng), any_interval(rng)
        last = timeline.last_step
        losses = [(rng.random() * 10, rng.randint(1, 9)) for _ in range(last)]
        metrics_log, progress, rows = (
            MetricsLog(every, timeline, lambda step: 1.0, 0.1),
            Progress(),
            [],
        )
        while progress.step < last:
            sink = losses[progress.step :][: rng.randint(1, 12)]
            rows += metrics_log.add_steps(progress, sink)
            rows += metrics_log.settle(progress, {}, asked=False, closing=progress.step == last)

        period = every.steps(timeline.steps_per_epoch)
        expected = []
        for first in range(0, last, period):
            totals, counts = zip(*losses[first : first + period], strict=True)
            expected.append((first + len(totals), pytest.approx(sum(totals) / sum(counts))))
        assert [(row["step"], row["train/loss"]) for row in rows] == expected


def test_an_alarm_counts_its_period_from_when_it_was_handled():
    now = 0.0
    intervals = {Alarm.SAVE: Interval(10, "seconds"), Alarm.LOG: Interval(1, "steps")}
    alarms = Alarms(intervals, stop_requested=lambda: False, clock=lambda: now)
    now = 9.0
    assert not alarms.any_due()
    now = 10.0
    assert alarms.agree(Group()) == {Alarm.SAVE}
    now = 25.0  # a slow save
    alarms.restart(frozenset({Alarm.SAVE}))
    now = 34.0
    assert not alarms.any_due()
    now = 35.0
    assert alarms.any_due()
