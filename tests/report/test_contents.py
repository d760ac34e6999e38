"""What the page says, whatever state the run's files are in."""

import copy
import json
import math
import os
import random
import shutil

import pytest

from tests import support
from tests.report.pages import SPIKES, Page, made_up, reported, store
from trainer.report import axes
from trainer.report.config import differences
from trainer.report.series import Series
from trainer.rundir.paths import RunDir
from trainer.schema.run import RunSpec

SECTIONS = ("Curves", "Events", "Where the time went", "Confusion", "Loss landscape", "Config")


def test_a_whole_run_has_every_part(tmp_path):
    page = reported(made_up(tmp_path))
    assert all(section in page.text for section in SECTIONS)
    assert "valid/accuracy 0.75" in page.text
    assert "MFU 25.0%" in page.text
    assert ["Training", "3.0 s", "75.0%", ""] in page.rows
    assert ["<script>", "5", "100.0%", "40.0%", "57.1%", ""] in page.rows
    for kind, place in {"checkpoint": 25, "fault": 50, "recovery": 25, "other": 75}.items():
        assert [mark["x"] for mark in page.with_class(f"mark {kind}")] == [f"{place}.00%"]
    assert [(band["x"], band["width"]) for band in page.with_class("replay")] == [("25.00%",) * 2]
    assert page.curve("label")[-1][0] == 1  # a column that the report knows nothing of
    assert "Damaged" not in page.text


def test_what_a_later_launch_changed_is_told_plainly(tmp_path):
    changed = {"time": 1, "event": "config_changed", "key": "callbacks.landscape"}
    events = [
        changed | {"old": {"size": 21}, "new": None},
        changed | {"old": None, "new": {"size": 21}},
        {"time": 2, "event": "exported", "step": 40, "path": "net.onnx"},
    ]
    run = made_up(tmp_path, events=events)
    landscape = json.loads(run.landscape.read_text())
    store(run.landscape, landscape | {"step": 30})
    page = reported(run)
    assert "Turned callbacks.landscape off." in page.text
    assert "Turned callbacks.landscape on." in page.text
    assert "Exported the weights to net.onnx." in page.text
    assert "Loss landscape, as of step 30" in page.text
    store(run.landscape, landscape | {"step": 40})
    assert "as of step" not in reported(run).text


def test_a_million_steps_stay_small_and_keep_their_spikes(marathon):
    page = Page(marathon.report)
    assert marathon.report.stat().st_size < 3_000_000
    corners = page.curve("train/loss")
    bottom, top = min(y for _, y in corners), max(y for _, y in corners)
    drawn = [(x * 10**6, 1 + 8 * (y - bottom) / (top - bottom)) for x, y in corners]
    outliers = [(step, loss) for step, loss in drawn if abs(loss - 5) > 0.6]
    assert [step for step, _ in outliers] == pytest.approx(sorted(SPIKES), abs=100)
    assert [loss for _, loss in outliers] == pytest.approx([9, 1, 7, 3], abs=0.01)
    assert 50 < len(page.with_class("mark fault")) < 100
    assert "Faults 5,000" in page.text


def test_many_columns_classes_and_rough_surfaces_stay_small(tmp_path):
    draw, grid = random.Random(0).random, list(range(256))
    surface = {"x": grid, "y": grid, "loss": [[draw() for _ in grid] for _ in grid]}
    cells = [[a, b, 1 + a] for a in range(100) for b in range(100)]
    run = made_up(
        tmp_path,
        classes=[f"class {n}" for n in range(100)],
        metrics=[{"step": 500 * n} | {f"c{c}": draw() for c in range(30)} for n in range(2001)],
        diagnostics={"step": 40, "splits": {"test": {"confusion": cells}}},
        landscape={"surfaces": [surface]},
    )
    page = reported(run)
    assert run.report.stat().st_size < 3_000_000
    assert "Also in metrics.jsonl" in page.text
    assert "Of 100 classes, these are the 80 with the most errors" in page.text


@pytest.mark.parametrize("seed", range(10))
def test_thinning_keeps_the_ends_and_the_extremes_of_every_part(seed):
    rng, series = random.Random(seed), Series()
    series.steps.extend(sorted(rng.sample(range(10**5), rng.randint(1, 3000))))
    series.values.extend(rng.gauss(0, 1) for _ in series.steps)
    whole, kept = list(zip(series.steps, series.values, strict=True)), series.extremes(20)
    assert kept == sorted(set(kept) & set(whole))
    assert (kept[0], kept[-1]) == (whole[0], whole[-1])
    assert len(kept) <= 42
    width = (whole[-1][0] - whole[0][0]) / 20
    for step, value in whole:
        near = [found for at, found in kept if abs(at - step) <= width]
        assert min(near) <= value <= max(near)


def test_an_axis_holds_any_values_and_tells_its_ticks_apart():
    rng = random.Random(0)
    cases = [[0], [5e-324], [5e-324, 1e300], [-1e300, 1e300], [7, 7], [1e6, 1e6 + 1], [-3]]
    for _ in range(500):
        middle = rng.choice([-1, 1]) * 10 ** rng.uniform(-12, 20)
        cases.append([middle, middle + abs(middle) * 10 ** rng.uniform(-14, 6)])
    for values in cases:
        axis = axes.fitted(values)
        assert all(0 <= axis.place(value) <= 1 for value in values), values
        assert 2 <= len({text for _, text in axis.ticks}) == len(axis.ticks) <= 8, values


@pytest.mark.parametrize(("name", "log"), [("valid/loss", True), ("valid/accuracy", False)])
def test_a_loss_may_have_a_log_axis_but_a_score_has_none(tmp_path, name, log):
    rows = [{"step": 1, name: 0.01}, {"step": 2, name: 0.9}]
    assert ("log scale" in reported(made_up(tmp_path, metrics=rows)).text) == log


def test_a_live_run_shows_its_whole_lines(tmp_path):
    run = made_up(tmp_path, summary=None)
    with run.metrics.open("a") as file:
        file.write('not JSON\n{"step": 41, "valid/loss": 0.5}\n{"step": 42, "valid/loss": 0.12')
    page = reported(run)
    assert "running" in page.text
    assert "latest valid/loss 0.5 Steps 41" in page.text
    assert "Confusion" not in page.text  # it is of an earlier result
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    assert "probably killed" in reported(run).text


def test_values_that_are_not_finite_are_marked_and_not_drawn(tmp_path):
    losses = [1.0, None, math.nan, 2.0, math.inf, "text", 3]
    rows = [{"step": 5 * n, "train/loss": loss} for n, loss in enumerate(losses)]
    page = reported(made_up(tmp_path, metrics=rows))
    assert [x for x, _ in page.curve("train/loss")] == [0, 15 / 40, 30 / 40]
    assert len(page.with_class("mark undefined")) == 3


@pytest.mark.parametrize(
    ("file", "lost"),
    [("config", "Config"), ("timing", "Where the time went"), ("landscape", "Loss landscape")],
)
def test_a_damaged_file_is_named_and_costs_only_its_own_part(tmp_path, file, lost):
    run = made_up(tmp_path)
    path = getattr(run, file)
    path.write_bytes(path.read_bytes()[:20] + b"\0\xff")
    page = reported(run)
    assert f"Damaged, and so left out: {path.name}." in page.text
    assert [section for section in SECTIONS if section not in page.text] == [lost]


def test_no_value_in_any_file_keeps_the_page_from_being_written(tmp_path):
    rng, run = random.Random(0), made_up(tmp_path)
    odd = [None, "text", -1, 0, 10**400, 1e308, math.nan, True, [], {}, [[None]], "\ud800"]
    paths = sorted(tmp_path.glob("*.json*"))
    for _ in range(50):
        path = rng.choice(paths)
        sound = support.rows(path) if path.suffix == ".jsonl" else json.loads(path.read_text())
        node = changed = copy.deepcopy(sound)
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.2:
                break
            node = node[key]
        node[key] = rng.choice(odd)
        store(path, changed)
        assert "Config" in reported(run).text
        store(path, sound)


def test_a_run_stored_by_the_first_version(tmp_path):
    shutil.copytree(support.ROOT / "tests/checkpoint/version-1/run", tmp_path / "run")
    page = reported(RunDir(tmp_path / "run"))
    assert "valid/accuracy 0.1811" in page.text
    assert ["checkpoint.every", "20"] in [row[:2] for row in page.rows]
    assert "Damaged" not in page.text


def test_only_what_differs_from_the_defaults_is_listed():
    config = RunSpec().model_dump(mode="json")
    assert list(differences(config)) == []
    config["optimizer"] = {"type": "sgd"}
    config["model"]["dropout"] = 0.5
    config["callbacks"] = {"progress": None, "history": {}}
    assert {key: value for key, value, _ in differences(config)} == {
        "model.dropout": "0.5",
        "optimizer.type": "sgd",
        "callbacks.progress": "null",
        "callbacks.history": "on",
    }


def test_secrets_stay_out(tmp_path, monkeypatch):
    monkeypatch.setenv("OWNER", "hunter2")
    arguments = {"api_key": "hunter2", "smtp": [{"Password": "hunter2"}], "tokens": 512}
    config = {
        "checkpoint": {
            "mirror": "s3://me:hunter2@bucket/run?signature=hunter2",
            "metadata": {"owner": "${oc.env:OWNER}", "hf_token": "hunter2"},
        },
        "callbacks": {"custom": {"mail": {"target": "a.B", "args": arguments}}},
    }
    change = {"key": "model.args.token", "old": "hunter2", "new": "hunter2", "message": "hunter2"}
    events = [
        {"event": "config_changed", **change},
        {"event": "mirror_failed", "message": "No answer from https://me:hunter2@host/run."},
    ]
    page = reported(made_up(tmp_path, config=config, events=events))
    assert "hunter2" not in page.source
    assert all(kept in page.text for kept in ("s3://bucket/run", "${oc.env:OWNER}", "512"))


@pytest.mark.parametrize(
    ("stored", "configured", "said"),
    [
        ("maximize", "auto", "higher"),
        ("minimize", "auto", "lower"),
        (None, "maximize", "higher"),
        (None, "auto", None),
    ],
)
def test_the_objectives_direction_is_read_and_never_guessed(stored, configured, said, tmp_path):
    objective = {"metric": "valid/mse", "direction": configured}
    summary = {"status": "finished", "metrics": {"valid/mse": 1.0}}
    summary |= {"objective": objective | {"direction": stored}} if stored else {}
    text = reported(made_up(tmp_path, config={"objective": objective}, summary=summary)).text
    found = [word for word in ("higher", "lower") if f"valid/mse: {word} is better" in text]
    assert found == ([said] if said else [])


@pytest.mark.parametrize(
    ("metric", "marker", "objective", "remark", "order"),
    [
        ("kl", {"metric": "valid/kl", "direction": "minimize"}, None, "lowest first", "bac"),
        ("mse", {"metric": "valid/mse", "direction": "maximize"}, None, "highest first", "cab"),
        ("kl", {"metric": "valid/kl"}, None, "Not ranked", "abc"),
        ("kl", {}, "valid/kl", "lowest first", "bac"),
        ("kl", {}, "valid/loss", "Not ranked", "abc"),
        ("mse", {}, None, "lowest first", "bac"),  # these two as 0.1.0 stored them
        ("r2", {}, None, "highest first", "cab"),
    ],
)
def test_a_sweep_is_ranked_only_in_a_known_direction(
    metric, marker, objective, remark, order, tmp_path
):
    (tmp_path / ".sweep").write_text(json.dumps(marker))
    lines = [f"{name},finished,{score},{name}" for name, score in zip("abc", "213", strict=True)]
    (tmp_path / "results.csv").write_text(
        "\n".join([f"model,status,valid/{metric},directory", *lines])
    )
    stated = {"objective": {"metric": objective, "direction": "minimize"}} if objective else {}
    made_up(tmp_path / "a", summary={"status": "finished", **stated})
    page = reported(RunDir(tmp_path))
    assert remark in page.text
    assert "".join(row[1] for row in page.rows[1:4]) == order


@pytest.mark.parametrize(("label", "named"), [(None, False), ("folder", True)])
def test_pictures_are_said_to_be_classed_by_a_column_only_if_they_have_one(label, named, tmp_path):
    config = {"task": {"type": "classification"}, "data": {"type": "images", "label": label}}
    page = reported(made_up(tmp_path, column="folder", config=config))
    assert "classification" in page.text
    assert ("classification of “folder”" in page.text) == named
