"""Kills at random moments, under a layout. TRAIN_SOAK_KILLS sets their number."""

import os
import random
import time

import psutil
import pytest

from tests.injection import Run, assert_identical, last_logged_step
from tests.resilience.sharded.layouts import LAYOUTS

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("TRAIN_SOAK_KILLS", "12"))
STRIDE = 8
RECIPE = (
    "model.hidden=[16,11]",
    f"steps={STRIDE * (KILLS + 2)}",
    "eval_every=3",
    "checkpoint.every=5",
    "sink.size=4",
)
REPLICATED = {
    "replicas": LAYOUTS["replicas"],
    "replicated stages": ("parallel.workers=4", "parallel.pipeline=2"),
}


@pytest.mark.parametrize("name", [*REPLICATED, "shard", "pipeline"])
def test_random_kills_change_no_bit_and_leak_nothing(folder, undisturbed, name):
    chance, arguments = random.Random(name), (*RECIPE, *(LAYOUTS | REPLICATED)[name])
    held = []
    with Run(folder, *arguments, leash=0) as run:
        for kill in range(KILLS):
            run.spare()
            run.allow(STRIDE * (kill + 1))
            run.until(lambda kill=kill: last_logged_step(folder) > STRIDE * kill + 2)
            time.sleep(chance.uniform(0, 0.1))
            ranks = run.ranks()
            # The last rank lives through it all.
            witness = psutil.Process(ranks.pop(max(ranks)))
            run.strike(chance.choice([*ranks.values()]))
            held.append((witness.num_fds(), witness.num_threads()))
        run.finish()

    recoveries = run.events("recovered")
    assert [kind for kind, _ in run.faults()] == ["kill"] * KILLS
    assert {row["source"] for row in recoveries} == {
        "replica" if name in REPLICATED else "snapshot"
    }
    assert max(row["steps_lost"] for row in recoveries) <= (1 if name in REPLICATED else 5)
    for counts in zip(*held, strict=True):
        assert min(counts[-3:]) < max(counts[:3]) + KILLS / 2, held
    assert_identical(folder, undisturbed(*arguments))
