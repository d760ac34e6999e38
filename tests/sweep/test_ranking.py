"""The table and `results.csv`."""

import csv
import io

import pytest

from trainer.engine.objective import Objective
from trainer.sweep.comparable import Criterion
from trainer.sweep.point import Point
from trainer.sweep.ranking import table_lines, winner
from trainer.sweep.results import Result, results_csv

R2 = Objective("valid/r2", higher_is_better=True)


def scored(key, **settings):
    return {
        Point((("model", name), (key, str(index))), ()): (
            Result("failed") if score is None else Result("finished", metrics={"valid/r2": score})
        )
        for name, scores in settings.items()
        for index, score in enumerate(scores)
    }


@pytest.mark.parametrize("key", ["seed", "data.fold", "data.split_seed"])
def test_settings_are_ranked_by_their_mean(key):
    results = scored(key, lucky=[0.9, 0.1], fragile=[1.0, None], steady=[0.6, 0.8])
    assert table_lines(results, Criterion(R2)) == [
        f"Ranked by valid/r2, highest first; mean and standard deviation over {key}.",
        "rank  model    valid/r2    runs",
        "1     steady   0.7 ± 0.14  2 finished",
        "2     lucky    0.5 ± 0.57  2 finished",
        "-     fragile  1           1 finished, 1 failed",
    ]
    assert winner(results, R2).shown == {"model": "steady", key: "1"}
    lowest = Objective("valid/r2", higher_is_better=False)
    assert winner(results, lowest).shown == {"model": "lucky", key: "1"}


def test_no_winner_among_failures_or_without_a_validation_set():
    assert winner(scored("seed", a=[None]), R2) is None
    assert winner(scored("seed", a=[0.5]), None) is None
    assert table_lines(scored("seed", a=[0.5]), Criterion(None))[-1].split()[:2] == ["-", "a"]


@pytest.mark.parametrize(
    ("key", "chosen"), [("seed", "1"), ("data.fold", "10"), ("data.split_seed", "10")]
)
def test_a_seed_is_chosen_by_its_score_and_a_split_is_not(key, chosen):
    results = scored(key, a=[0.5, 0.9, *[0.5] * 8, 0.1])
    for order in (results, dict(reversed(results.items()))):
        assert winner(order, R2).shown[key] == chosen


def test_users_text_stays_text():
    texts = ["=1+1", "@SUM(A1)", "-0.5", "'a,\"b\"\nc'"]
    finished = Result("finished", metrics={"valid/r2": -1e-05})
    results = {Point((("data.label", text),), ()): finished for text in texts}
    rows = list(csv.DictReader(io.StringIO(results_csv(results, R2))))
    assert [row["data.label"] for row in rows] == ["'=1+1", "'@SUM(A1)", "-0.5", 'a,"b"\nc']
    assert {row["valid/r2"] for row in rows} == {"-1e-05"}
