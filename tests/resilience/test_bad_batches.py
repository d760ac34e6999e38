"""A step that fails twice is the data's fault, or the config's."""

import random

import pytest

from tests import launcher, support
from tests.injection import assert_identical, fit, inject

BAD_LINE = 106  # not in the first batch, before which there is no running mean
SKIPPING = "fault_tolerance.skip_bad_batches=true"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A regression table of 10 batches. One label is far off."""
    chance = random.Random(0)
    lines = ["a,b,label"]
    for _ in range(320):
        a, b = chance.gauss(), chance.gauss()
        lines.append(f"{a:.4f},{b:.4f},{1000 if len(lines) + 1 == BAD_LINE else a - b:.4f}")
    path = tmp_path_factory.mktemp("data") / "table.csv"
    path.write_text("\n".join(lines) + "\n")
    return f"data.path={path}", "task=regression", "data.valid=0", "parallel.workers=2", "epochs=2"


def make_the_outlier_nonfinite():
    """Data is checked as it is read, so no file can do this."""

    def poison(feed, split, *_):
        split.arrays["inputs"][split.origins == BAD_LINE] = float("nan")

    launcher.precede("trainer.engine.feed:Feed.__init__", poison)


def test_a_bad_batch_stops_the_run_and_is_named(folder, table):
    run = fit(folder, *table, prepare=make_the_outlier_nonfinite, status=1)

    first, second = run.events("fault")
    assert (first["kind"], first["step"]) == (second["kind"], second["step"])
    assert len(first["lines"]) == 32 and BAD_LINE in first["lines"]
    assert f"non-finite at step {first['step']} on rank {first['rank']}" in run.output
    assert f"The loss is not finite for {BAD_LINE}." in support.summary(folder)["reason"]


def test_a_bad_batch_is_skipped_and_recorded_whatever_else_fails(folder, table):
    reference = folder.with_name("reference")
    run = fit(reference, *table, SKIPPING, prepare=make_the_outlier_nonfinite)

    skipped = run.events("batch_skipped")
    assert [BAD_LINE in row["lines"] for row in skipped] == [True, True]
    steps = [row["step"] for row in skipped]
    assert support.summary(reference)["skipped_steps"] == steps

    everyone = inject(("kill", steps[0] + 1, 0), ("kill", steps[0] + 1, 1), ("kill", steps[1], 0))
    fit(folder, *table, SKIPPING, everyone, prepare=make_the_outlier_nonfinite)
    assert_identical(folder, reference)


def test_a_spike_is_a_bad_batch_only_if_configured(folder, table, undisturbed):
    def highest_loss(run_dir):
        return max(row.get("train/loss", 0) for row in support.rows(run_dir / "metrics.jsonl"))

    run = fit(folder, *table, SKIPPING, "fault_tolerance.spike_factor=10")

    assert run.faults() == [("spike", None)] * 4
    for row in run.events("batch_skipped"):
        assert f"Line {BAD_LINE} has the highest loss" in row["message"]
    assert highest_loss(folder) < highest_loss(undisturbed(*table)) / 10
