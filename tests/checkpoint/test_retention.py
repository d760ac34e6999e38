"""Which checkpoints stay. Each save here is by a new saver, as after a resume."""

import random

import pytest

from tests.checkpoint.stores import Bench, same, state
from trainer.checkpoint import writer
from trainer.checkpoint.directory import CheckpointDirectory


def test_the_last_n_stay_in_order_of_step_not_of_name(tmp_path):
    assert Bench(tmp_path, keep=2).save(8, 9, 10, 11).steps() == [10, 11]


def test_the_best_k_stay_and_a_tie_goes_to_the_earlier(tmp_path):
    bench = Bench(tmp_path, keep=1, best=2)
    scores = [0.1, 0.9, None, 0.7, float("nan"), 0.7, -3.0, None]
    for step, score in enumerate(scores, start=1):
        bench.save(step, score=score)
    assert bench.steps() == [2, 4, 8]
    with bench.saver() as saver:
        verdicts = [saver.would_be_best(score) for score in (0.6, 0.7, 0.71, float("inf"))]
    assert verdicts == [False, False, True, False]


def test_no_score_is_best_when_none_are_kept(tmp_path):
    with Bench(tmp_path).saver() as saver:
        assert not saver.would_be_best(1.0)


def test_one_per_period_stays(tmp_path):
    bench = Bench(tmp_path, keep=1, keep_every="1h")
    for step in range(1, 13):
        with bench.saver(clock=lambda step=step: step * 25 * 60.0) as saver:
            saver.save(state(step))
    assert bench.steps() == [1, 4, 7, 10, 12]


def test_a_finished_runs_checkpoint_always_stays(tmp_path):
    bench = Bench(tmp_path, keep=1).save(1, 2).save(3, required=True, pinned=True).save(4, 5)
    assert bench.steps() == [3, 5]


def test_saving_an_earlier_step_prunes_neither_it_nor_a_later_one(tmp_path):
    assert Bench(tmp_path, keep=1).save(9, 4, 5).steps() == [5, 9]


@pytest.mark.parametrize("deduplicate", [False, True])
def test_a_save_looks_at_no_more_checkpoints_when_more_are_kept(tmp_path, monkeypatch, deduplicate):
    monkeypatch.setattr(writer, "_KEPT_PER_SAVE", 4)
    looks, directory = [], CheckpointDirectory.directory
    monkeypatch.setattr(
        CheckpointDirectory, "directory", lambda *args: looks.append(1) or directory(*args)
    )
    bench = Bench(tmp_path, keep=40, deduplicate=deduplicate).save(*range(1, 41))
    looks.clear()
    bench.save(*range(41, 84))
    assert len(looks) / 43 < 20
    assert bench.steps() == list(range(44, 84))


def test_only_what_the_run_wrote_is_deleted(tmp_path):
    bench = Bench(tmp_path / "run", keep=1).save(1)
    (bench.directory(1) / "notes.txt").write_text("mine")
    for name in ("step-0", "step-01", "step-1-copy"):
        (bench.run.checkpoints / name).mkdir()
    bench.save(2)
    moved = bench.directory(2).rename(tmp_path / "moved")
    bench.directory(2).symlink_to(moved)
    bench.save(3)
    assert bench.names() == [
        *("pruned-step-1", "step-0", "step-01", "step-1-copy", "step-2", "step-3")
    ]
    assert [p.name for p in (bench.run.checkpoints / "pruned-step-1").iterdir()] == ["notes.txt"]
    assert (moved / "manifest.json").exists()


@pytest.mark.parametrize("seed", range(4))
def test_pruning_as_it_goes_keeps_what_the_whole_history_calls_for(tmp_path, seed):
    chance = random.Random(seed)
    keep, best = chance.randint(1, 3), chance.randint(0, 3)
    bench, scores = Bench(tmp_path, keep=keep, best=best), {}
    for step in range(1, 16):
        score = chance.choice([None, chance.random()])
        bench.save(step, score=score)
        if score is not None:
            scores[step] = score
        top = sorted(scores, key=scores.get, reverse=True)[:best]
        assert bench.steps() == sorted({*range(1, step + 1)[-keep:], *top})
    assert same(bench.restore(), state(15))
