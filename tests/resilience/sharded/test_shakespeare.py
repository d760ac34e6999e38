"""The shipped GPT under each layout: kills from outside, and checkpoints that change layout."""

import pytest

from tests.resilience.sharded.layouts import (
    ALONE,
    LAYOUTS,
    kill_in_turn,
    save_again,
    shakespeare,
    stored_bytes,
)

pytestmark = pytest.mark.slow

SHORT = ("steps=16", "schedule.warmup=2", "sink.size=2", "fault_tolerance.verify_every=4")


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_rank_killed_from_outside_changes_no_bit(folder, undisturbed, name):
    arguments, recipe = (*SHORT, *LAYOUTS[name]), shakespeare()
    reference = undisturbed(*arguments, recipe=recipe)
    victims = [(5, 0), (10, {"replicas": 3, "all": 6}.get(name, 1))]
    for row in kill_in_turn(folder, reference, arguments, victims, recipe=recipe):
        assert row["source"] == ("replica" if name == "replicas" else "snapshot")
        assert row["steps_lost"] <= (1 if name == "replicas" else 4)


def test_a_checkpoint_passes_through_every_layout_unchanged_and_hardly_grows(tmp_path, undisturbed):
    run = undisturbed(*SHORT, *LAYOUTS["shard"], recipe=shakespeare())
    sizes = {}
    for name in ("all", "tensor", "replicas", "pipeline", "alone", "shard"):
        run = save_again(run, tmp_path / name, LAYOUTS.get(name, ALONE))
        sizes[name] = stored_bytes(run)
    assert max(sizes.values()) <= 1.02 * sizes["alone"], sizes
