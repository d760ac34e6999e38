"""The report at the end of real runs and sweeps, and `mode=report`."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests import support
from tests.launcher import PACED, start
from tests.report.pages import Page, made_up, reported
from tests.support import SMALL, contents
from trainer.cli import main
from trainer.modes.report import leave_report
from trainer.rundir.paths import RunDir


def test_a_run_ends_with_a_report_that_agrees_with_its_summary(classified):
    page, metrics = Page(classified.report), support.summary(classified.path)["metrics"]
    assert set(metrics) == {"valid/loss", "valid/accuracy"}
    assert f"valid/loss {metrics['valid/loss']:.4g}" in page.text
    assert "killed by SIGKILL" in page.text
    assert [mark["x"] for mark in page.with_class("mark fault")] == ["50.00%"]
    cells = json.loads(classified.diagnostics.read_text())["splits"]["valid"]["confusion"]
    right = sum(count for true, predicted, count in cells if true == predicted)
    assert right / sum(cell[2] for cell in cells) == pytest.approx(metrics["valid/accuracy"])
    assert "Confusion matrix" in page.text


def test_it_shows_what_the_callbacks_and_the_supervisor_recorded(classified):
    page = Page(classified.report)
    surfaces = json.loads(classified.landscape.read_text())["surfaces"]
    assert len(page.with_class("line trail")) == len(surfaces) == 2
    assert f"MFU {support.summary(classified.path)['flops']['mfu']:.1%}" in page.text
    assert {"Training", "Recovering"} <= {row[0] for row in page.rows if row}
    assert [(band["x"], band["width"]) for band in page.with_class("replay")] == [
        ("33.33%", "13.33%")  # from the checkpoint of step 10 to step 14, of 30
    ]
    assert "Damaged" not in page.text


def test_a_regression_shows_the_residuals_that_its_metrics_came_from(swept):
    run = RunDir(swept[0].path / "optimizer.lr=1e-2,seed=0")
    found = json.loads(run.diagnostics.read_text())["splits"]["valid"]["residuals"]
    errors = [abs(predicted - true) for true, predicted in found["points"]]
    mae = support.summary(run.path)["metrics"]["valid/mae"]
    assert sum(errors) / found["examples"] == pytest.approx(mae, rel=1e-4)
    assert 0.98 * len(errors) <= sum(found["counts"]) <= len(errors)
    assert Page(run.report).source.count("<circle") > 2 * len(errors)


def test_a_failed_run_has_a_report_that_says_why(swept):
    run = RunDir(swept[0].path / "optimizer.lr=1e30,seed=0")
    page = Page(run.report)
    assert page.with_class("banner bad")
    reason = support.summary(run.path)["reason"]
    assert " ".join(reason.split()) in " ".join(page.text.replace(" Details ", " ").split())


def test_a_sweep_is_ranked_as_its_command_prints(swept):
    directory, printed = swept
    page = Page(directory.report)
    ranks = re.findall(r"^(\d) +(1e-\d) ", printed, flags=re.MULTILINE)
    assert [tuple(row[:2]) for row in page.rows[1:3]] == ranks == [("1", "1e-2"), ("2", "1e-4")]
    assert (page.rows[3][1], page.rows[3][-2]) == ("1e30", "2 failed")
    assert "By valid/r2, highest first; mean and standard deviation over seed" in page.text
    assert len(page.with_class("lost")) == 4  # two failures, under each of two keys
    assert "Failed points" in page.text


def test_the_mode_needs_no_torch_data_or_sound_config(classified, swept, tmp_path):
    shutil.copytree(classified.path, tmp_path / "moved")
    shutil.copytree(swept[0].path, tmp_path / "sweep")
    (tmp_path / "moved/config.yaml").write_text("model: [")
    program = (
        "import sys; from trainer.cli.main import run\n"
        "for name in 'moved', 'sweep':\n"
        "    assert run(['mode=report', f'run_dir={name}', f'output=out/{name}.html']) == 0\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=120)
    assert "Confusion matrix" in Page(tmp_path / "out/moved.html").text
    assert Page(tmp_path / "out/sweep.html").rows == Page(swept[0].report).rows


def test_a_live_run_is_reported_and_goes_on(tmp_path):
    run = RunDir(tmp_path / "run")
    with start(run.path, *SMALL, *PACED, "steps=400", "sink.compile=false") as launch:
        launch.reach(30)
        support.wait_for(lambda: support.rows(run.metrics))
        assert main.run(["mode=report", f"run_dir={run.path}"]) == 0
        assert "The run has not ended" in Page(run.report).text
        launch.finish()
    assert "Steps 400" in Page(run.report).text


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ([], "needs run_dir="),
        (["run_dir=absent"], "does not exist"),
        (["run_dir=."], "neither a run nor a sweep"),
        (["run_dir=run", "output=run/summary.json"], "ends in .html"),
        (["run_dir=run", "epochs=3"], "has no use for it"),
    ],
)
def test_bad_requests_are_refused_and_change_nothing(tmp_path, monkeypatch, capsys, words, reason):
    monkeypatch.chdir(tmp_path)
    made_up(tmp_path / "run")
    before = contents(tmp_path)
    assert main.run(["mode=report", *words]) == 2
    assert reason in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_report_that_cannot_be_written_fails_only_its_own_mode(tmp_path, capsys):
    run, said = made_up(tmp_path), []
    run.report.mkdir()
    leave_report(run, said.append)
    assert said == ["note: report.html could not be written: Is a directory."]
    assert main.run(["mode=report", f"run_dir={tmp_path}"]) == 1
    assert "cannot be written: Is a directory" in capsys.readouterr().err


def test_a_sweep_without_results_says_so(tmp_path):
    (tmp_path / ".sweep").touch()
    assert "no points to show" in reported(RunDir(tmp_path)).text
