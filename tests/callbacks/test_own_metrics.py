"""Metrics and training terms that users' code has named, in every place that shows metrics."""

import json
import math
import random

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import launcher, support
from tests.callbacks.own_task import MARKUP, METRICS, TERMS
from tests.callbacks.recorders.readers import board, mlflow_run
from tests.report.pages import Page
from trainer.callbacks.progress import ProgressDisplay
from trainer.callbacks.prometheus.exporter import Exporter
from trainer.console.screen import Screen
from trainer.rundir.paths import RunDir
from trainer.schema.callbacks.console import ProgressSpec
from trainer.schema.callbacks.monitors import PrometheusSpec
from trainer.state import Lap
from trainer.wording import format_metrics, printable

RUN = (
    *(f"data.path={support.DIGITS}", "data.label=label", "steps=8", "log_every=2", "eval_every=4"),
    *("device=cpu", "threads=1", "sink.compile=false"),
)
OWN_TASK = ("model=mlp", "model.hidden=[4]", "task._target_=tests.callbacks.own_task.OwnTask")
OBSERVERS = [f"callbacks.{name}={{}}" for name in ("history", "summary", "flops", "loss_monitor")]
EXPECTED = {f"{split}/{name}": v for split in ("train", "valid") for name, v in TERMS.items()}
EXPECTED |= {f"valid/{name}": value for name, value in METRICS.items()}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("own")
    done = launcher.train(
        *(*RUN, *OWN_TASK, *OBSERVERS, "callbacks.prometheus={}", "callbacks.landscape.size=3"),
        *("objective.metric=valid/misses", "objective.direction=minimize"),
        *(f"callbacks.mlflow.tracking_uri={home / 'store'}", "run_dir=run"),
        cwd=home,
    )
    assert not support.events(home / "run", "callback_failed")
    return home / "run", done.stdout


def test_the_terminal_shows_them_on_one_line_each(finished):
    _, printed = finished
    assert "\x1b" not in printed
    [progress] = [line for line in printed.splitlines() if line.startswith("step 8/8")]
    assert "valid/misses" in progress
    assert all(f"train/{printable(name)} {value:g}" in progress for name, value in TERMS.items())
    assert all(f"{printable(name)} {value:g}" in printed for name, value in EXPECTED.items())


def test_history_tensorboard_and_prometheus_have_them_by_name(finished):
    run, _ = finished
    history, shown = json.loads((run / "history.json").read_text()), board(run)
    [page] = run.rglob("*.prom")
    families = {family.name: family for family in text_string_to_metric_families(page.read_text())}
    gauges = {sample.labels["name"]: sample.value for sample in families["train_metric"].samples}
    for name, value in EXPECTED.items():
        assert history[name][-1] == gauges[name] == value
        assert shown.Scalars(printable(name))[-1].value == value


def test_mlflow_keeps_each_apart(finished):
    metrics = mlflow_run(finished[0].parent / "store")[1].data.metrics
    found = [
        value
        for key, value in metrics.items()
        if key.startswith(("train/", "valid/")) and not key.endswith(("loss", "misses"))
    ]
    assert sorted(found) == sorted(EXPECTED.values())
    assert metrics["valid/x/y"] == 6 and metrics["train/lr"] == 1


def test_the_report_draws_each_as_text_and_states_the_direction(finished):
    page = Page(finished[0] / "report.html")
    assert "valid/misses: lower is better" in page.text and "own_task.OwnTask" in page.text
    assert "baseline" not in page.text and "Damaged" not in page.text
    assert all(page.curve(name) for name in EXPECTED if MARKUP not in name)
    assert "<img src=x>" in page.text and "img" not in {tag for tag, _ in page.elements}
    charts = [
        json.loads(attrs["data-lines"]) for _, attrs in page.elements if "data-lines" in attrs
    ]
    names = [[line["name"] for line in chart["lines"]] for chart in charts]
    assert names[:2] == [["train/loss", "valid/loss"], ["valid/misses"]]
    assert ["lr"] in names and ["train/lr", "valid/lr"] in names


def test_a_sweep_of_a_models_own_loss_is_ranked_in_the_stated_direction(tmp_path):
    launcher.train(
        *("-m", *RUN, "task=from_model", "model._target_=tests.callbacks.own_task.Autoencoder"),
        *("objective.metric=valid/code_size", "objective.direction=minimize", *OBSERVERS),
        *("optimizer.lr=1e-4,1e-1", "run_dir=sweep"),
        cwd=tmp_path,
    )
    page = Page(tmp_path / "sweep" / "report.html")
    assert "By valid/code_size, lowest first" in page.text
    assert float(page.rows[1][2]) < float(page.rows[2][2])
    points = sorted((tmp_path / "sweep").glob("*/report.html"))
    assert len(points) == 2
    for point in points:
        own = Page(point)
        assert not support.events(point.parent, "callback_failed")
        assert "the model's own loss" in own.text and "Damaged" not in own.text
        assert own.curve("train/code_size") and own.curve("valid/loss")


@pytest.mark.parametrize(
    ("objective", "shown"), [("loss", "valid/loss 1  valid/a 2"), ("b", "valid/loss 1  valid/b 3")]
)
def test_the_progress_line_always_has_the_objective(objective, shown, capsys):
    progress = ProgressDisplay(ProgressSpec(), Screen(), f"valid/{objective}")
    progress.on_row({"train/loss": 9, "valid/loss": 1, "valid/a": 2, "valid/b": 3})
    progress.on_row({"train/loss": 9, "train/valid/c": 1e300, "train/undefined": None})
    progress.on_lap(Lap(1, 1, 1, 0.5, 1.0, 0.0))
    assert capsys.readouterr().out == f"step 1  epoch 1  loss 0.5  {shown}  train/valid/c 1e+300\n"


def test_a_term_that_stops_being_finite_does_not_keep_its_old_gauge(tmp_path):
    exporter = Exporter(PrometheusSpec(), RunDir(tmp_path), [], None, None)
    for step, value in enumerate([1.0, None]):
        exporter.on_row({"step": step, "train/term": value})
    [family] = [family for family in exporter.collect() if family.name == "train_metric"]
    assert math.isnan(family.samples[0].value)


def test_any_name_is_one_printable_line_and_a_key_of_its_own_in_mlflow():
    from mlflow.utils.validation import _validate_metric_name

    from trainer.callbacks.mlflow.sender import metric_keys

    generator = random.Random(0)
    for _ in range(200):
        lengths = (generator.choice([0, 1, 2, 3, 4, 300]) for _ in range(20))
        names = {"valid/" + "".join(generator.choices("a/. +\n\x1b語\ud800", k=n)) for n in lengths}
        assert format_metrics(dict.fromkeys(names, 1.0)).isprintable()
        keys = metric_keys(names)
        assert len(set(keys)) == len(names)
        assert not any(key.startswith(f"{other}/") for key in keys for other in keys)
        for key in keys:
            _validate_metric_name(key)
            assert len(key.encode()) <= 250
