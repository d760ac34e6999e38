"""Successive halving, and the pauses that it is made of."""

import random

import pytest

from tests.launcher import Command, train
from tests.support import SMALL, events, logged, summary, wait_for, weights
from tests.sweep.results import results
from trainer.config.library import Library
from trainer.config.request import load_request
from trainer.engine.objective import Objective
from trainer.errors import InputError
from trainer.schema.sweep import HalvingSpec
from trainer.sweep.checking import CheckedPoint
from trainer.sweep.command import plan_points
from trainer.sweep.grammar import SearchInterval
from trainer.sweep.halving import Halving, pauses, pauses_of_sweep
from trainer.sweep.point import Point
from trainer.sweep.results import Result

GRID = (
    *("-m", *SMALL[:5], "steps=16", "log_every=1", "threads=1", "schedule=cosine"),
    *("hydra/sweeper=halving", "hydra.sweeper.factor=2"),
)
RATES = "optimizer.lr=1e-5,3e-2,1e30,1e-4,1e-2"


@pytest.fixture(scope="module")
def halved(tmp_path_factory):
    home = tmp_path_factory.mktemp("halving")
    train(*GRID, RATES, "run_dir=s", cwd=home, status=1)
    return home / "s"


def test_the_best_go_on_and_end_as_their_lone_runs(halved):
    rows = {row["optimizer.lr"]: row for row in results(halved)}
    assert {rate: (row["status"], row["steps_trained"]) for rate, row in rows.items()} == {
        "1e-5": ("paused", "4"),
        "3e-2": ("finished", "16"),
        "1e30": ("failed", rows["1e30"]["steps_trained"]),
        "1e-4": ("paused", "8"),
        "1e-2": ("finished", "16"),
    }
    assert not rows["1e-4"]["valid/loss"] and "valid/loss" in rows["1e-4"]["reason"]
    point = halved / rows["3e-2"]["directory"]
    assert [row["step"] for row in events(point, "resumed")] == [4, 8]

    words = [word for word in GRID if not word.startswith(("-m", "hydra"))]
    train(*words, "optimizer.lr=3e-2", "run_dir=alone", cwd=halved.parent)
    alone = halved.parent / "alone"
    assert weights(point) == weights(alone) and summary(point)["exact"]
    assert logged(point) == logged(alone)
    assert logged(point, "valid/loss") == logged(alone, "valid/loss")


def test_a_killed_search_resumes_to_the_same_results(halved, tmp_path):
    words, point = (*GRID, RATES, "run_dir=s"), tmp_path / "s" / "optimizer.lr=3e-2"
    with Command(*words, cwd=tmp_path):  # which kills it
        wait_for(lambda: events(point, "resumed"))
    train(*words, cwd=tmp_path, status=1)
    assert results(tmp_path / "s") == results(halved)
    assert weights(point) == weights(halved / point.name)
    assert len(events(tmp_path / "s" / "optimizer.lr=1e-5", "worker_started")) == 1


def test_a_pause_scores_the_best_weights_if_they_are_to_be_the_result(tmp_path):
    # Early stopping goes by the highest loss here, so the first evaluation stays the best.
    words = *SMALL[:5], "steps=16", "eval_every=2", "pause_at=0.5", "threads=1", "run_dir=run"
    stopping = "callbacks.early_stopping={patience:9,restore_best:true}"
    train(
        *words,
        stopping,
        "objective={metric:valid/loss,direction:maximize}",
        cwd=tmp_path,
        status=75,
    )
    losses = [*dict(logged(tmp_path / "run", "valid/loss")).values()]
    assert summary(tmp_path / "run")["metrics"]["valid/loss"] == losses[0] > losses[-1]


class Losses:
    """Stands in for the runner. A point has 8 steps, and its loss is its rank over its steps."""

    def __init__(self, directory):
        self.directory, self.steps, self.results = directory, {}, {}

    def run(self, points, on_result=lambda *_: None):
        for point, checked in points.items():
            share = float(checked.words[-1].partition("=")[2]) if checked.words else 1
            steps = self.steps[point] = max(self.steps.get(point, 0), round(8 * share))
            scores = {"valid/loss": float(point.shown["rank"]) / steps}
            paused = Result("paused", steps=steps, at_pause=scores)
            self.results[point] = paused if steps < 8 else Result("finished", "", steps, scores)
            on_result(point, self.results[point])

    def sweep(self, ranks, **settings):
        points, self.results = {}, {}
        for point in (Point((("rank", str(rank)),), ()) for rank in ranks):
            state = point in self.steps, self.steps.get(point) == 8
            points[point] = CheckedPoint((), 1, 0, None, None, "", *state)
        spec, objective = HalvingSpec(factor=2, **settings), Objective("valid/loss", False)
        shares = pauses_of_sweep(spec, points, self.directory)
        Halving(spec.factor, shares, self, self.directory, objective).run(points, [*self.steps])
        return [self.results[point].steps for point in points]


def test_added_settings_meet_the_others_at_the_same_pauses(tmp_path):
    runner = Losses(tmp_path)
    assert runner.sweep([12, 13, 14]) == [8, 8, 4]
    # Five settings would pause at step 2 too. The one of rank 13 is dropped, but has finished.
    assert runner.sweep([12, 13, 14, 10, 11]) == [8, 8, 4, 8, 8]
    with pytest.raises(InputError, match=r"hydra\.sweeper\.rungs"):
        runner.sweep([12, 13, 14], rungs=3)
    (tmp_path / "rungs.json").unlink()
    with pytest.raises(InputError, match="without halving"):
        runner.sweep([12, 13, 14])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [(3, []), (4, [1 / 3]), (27, [1 / 9, 1 / 3]), (28, [1 / 27, 1 / 9, 1 / 3])],
)
def test_the_pauses_leave_few_settings_to_finish(settings, expected):
    assert pauses(HalvingSpec(), settings) == pytest.approx(expected)


@pytest.mark.parametrize("log", [False, True])
def test_draws_reach_both_ends_of_an_interval_and_no_further(log):
    chance = random.Random(0)
    whole, fractions = SearchInterval(2, 5, log, True), SearchInterval(0.1, 0.3, log, False)
    assert {whole.at(chance.random()) for _ in range(200)} == {"2", "3", "4", "5"}
    drawn = [float(fractions.at(share)) for share in (0, 0.5, 1 - 1e-12)]
    assert drawn == pytest.approx([0.1, 0.03**0.5 if log else 0.2, 0.3], rel=1e-5)


def test_every_shipped_space_composes_and_a_typed_key_stays_out(tmp_path):
    library = Library(tmp_path)
    for model in set(library.options("search")) - {"auto"}:
        words = [*SMALL[:2], f"model={model}", "search=auto", "optimizer.weight_decay=0.5"]
        words += ["model.name=a/b"] * (model == "huggingface")
        _, space, points = plan_points(words, library)
        assert "optimizer.weight_decay" not in [axis.key for axis in space.axes]
        assert len({point.name for point in points}) == 27
        specs = [load_request(p.words, tmp_path, library.files).spec for p in points[:2]]
        assert specs[0].optimizer.lr != specs[1].optimizer.lr and specs[0].model.type == model


def test_a_recipes_list_is_one_value(tmp_path):
    def points(params):
        (tmp_path / "r.yaml").write_text(f"hydra: {{sweeper: {{params: {params}}}}}")
        return plan_points([f"+experiment={tmp_path / 'r.yaml'}"], Library(tmp_path))[2]

    assert len(points("{model.hidden: [8, 8], vars.a: [1], seed: '0,1'}")) == 2
    with pytest.raises(InputError, match=r"params\.seed: .* brackets: 0,1"):
        points("{seed: [0, 1]}")
