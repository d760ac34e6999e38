"""What a run shows: the progress bar and its plain lines, the monitors, and the history."""

import json
import os
import re
import signal
import termios
import time

import pytest

from tests.launcher import PACED, fit, interrupt, start
from tests.support import SMALL, logged, summary
from trainer.callbacks.progress import ProgressDisplay, TimeMonitor
from trainer.console.progress_bar import REDRAW_SECONDS
from trainer.console.screen import Screen
from trainer.schema.callbacks.console import ProgressSpec, TimeMonitorSpec
from trainer.state import Lap

THREE_EPOCHS = (*SMALL, "batch_size=32", "epochs=3")
ENDLESS = (*SMALL, "steps=1000000", "sink.compile=false")
XTERM = {"TERM": "xterm-256color", "LANG": "C.UTF-8"}
ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


def terminal(columns):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (24, columns))
    return {"terminal": (ours, theirs), "env": XTERM | {"COLUMNS": str(columns)}}


def lap(step, steps=10, seconds=1.0, data_seconds=0.0):
    return Lap(step, 1, steps, 0.5, seconds, data_seconds)


@pytest.mark.parametrize("columns", [40, 80])
def test_a_terminal_gets_a_live_bar_that_fits_it(columns, tmp_path):
    with start(tmp_path / "run", *ENDLESS, *PACED, **terminal(columns)) as live:
        live.reach(1)
        time.sleep(REDRAW_SECONDS)  # or a quick machine gets there with one drawing
        live.reach(400)
        live.signal_group(signal.SIGINT)
        output = live.finish(128 + signal.SIGINT)
    lines = re.split(r"[\r\n]+", ESCAPE.sub("", output))
    bars = [line for line in lines if line.startswith(("━", "╸", "╺"))]
    assert len(set(bars)) > 1
    assert max(map(len, bars)) <= columns
    assert "…" not in output
    if columns == 80:
        assert re.search(r"step [\d,]+/1,000,000.*loss \d.* steps/s .*\d:\d\d left", bars[-1])
    assert output.rfind(SHOW_CURSOR) > output.rfind(HIDE_CURSOR)
    assert "━" not in output.partition("Stopped by SIGINT")[2]


def test_a_dumb_terminal_gets_plain_lines(tmp_path):
    output = fit(tmp_path / "run", *SMALL, "steps=5", **terminal(80) | {"env": {"TERM": "dumb"}})
    assert "step 5/5" in output
    assert "\x1b" not in output


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("watched") / "run"
    watchers = [f"callbacks.{name}={{}}" for name in ("loss_monitor", "time_monitor", "history")]
    return run_dir, fit(run_dir, *THREE_EPOCHS, "log_every=20", *watchers, env=XTERM)


def test_a_log_gets_plain_lines(watched):
    run_dir, output = watched
    assert not re.search("[\x1b\r]", output)
    accuracy = summary(run_dir)["metrics"]["valid/accuracy"]
    assert re.search(rf"^step 135/135  epoch 3  loss .* steps/s .* {accuracy:.4g}$", output, re.M)


def test_the_loss_monitor_prints_each_logged_loss(watched):
    run_dir, output = watched
    printed = re.findall(r"^epoch \d  step (\d+)  train/loss (\S+)", output, re.M)
    assert printed == [(str(step), f"{loss:.4g}") for step, loss in logged(run_dir)]
    assert len(printed) == 7


def test_the_time_monitor_prints_each_epoch(watched):
    pattern = r"^step (\d+)  45 steps in \S+ s  (\S+) ms a step  (\S+) ms of it waiting for data"
    printed = re.findall(pattern, watched[1], re.M)
    assert [step for step, _, _ in printed] == ["45", "90", "135"]
    assert all(float(whole) > float(waiting) for _, whole, waiting in printed)


def test_the_history_has_a_value_per_epoch_over_all_launches(watched, tmp_path):
    history = json.loads((watched[0] / "history.json").read_text())
    assert (history["epoch"], history["step"]) == ([1, 2, 3], [45, 90, 135])
    assert history["valid/loss"] == [loss for _, loss in logged(watched[0], "valid/loss")]

    run_dir = tmp_path / "run"
    interrupt(run_dir, *THREE_EPOCHS, "epochs=8", "callbacks.history={}", at=70, by=signal.SIGKILL)
    fit(run_dir)
    resumed = json.loads((run_dir / "history.json").read_text())
    assert resumed["epoch"] == [*range(1, 9)]
    assert resumed["valid/loss"][:3] == history["valid/loss"]


def test_a_run_outlives_the_reader_of_its_output(tmp_path):
    run_dir = tmp_path / "run"
    with start(run_dir, *SMALL, "steps=400", *PACED) as live:
        live.reach(5)
        live.hang_up()
        live.finish()
    assert (summary(run_dir)["status"], summary(run_dir)["steps"]) == ("finished", 400)


def test_progress_works_out_speed_and_time_left_and_keeps_to_its_interval(capsys):
    now = 0.0
    progress = ProgressDisplay(ProgressSpec(), Screen(), clock=lambda: now)
    progress.on_start(500, 1000)
    for step in range(510, 620, 10):
        now += 2.0
        progress.on_lap(lap(step))
    assert capsys.readouterr().out.splitlines() == [
        "step 510/1,000  epoch 1  loss 0.5",
        "step 560/1,000  epoch 1  loss 0.5  5.0 steps/s  0:01:28 left",
        "step 610/1,000  epoch 1  loss 0.5  5.0 steps/s  0:01:18 left",
    ]
    now += 2.0
    progress.on_lap(lap(620))
    progress.close()  # as after an early stop
    assert capsys.readouterr().out == "step 620/1,000  epoch 1  loss 0.5  5.0 steps/s\n"


def test_the_time_monitor_averages_over_sinks_and_reports_the_rest_at_the_end(capsys):
    monitor = TimeMonitor(TimeMonitorSpec(every=20), Screen(), steps_per_epoch=100)
    for each in (lap(10, seconds=1, data_seconds=0.5), lap(20, seconds=3), lap(25, steps=5)):
        monitor.on_lap(each)
    monitor.close()
    assert capsys.readouterr().out.splitlines() == [
        "step 20  20 steps in 4.000 s  200.000 ms a step  25.000 ms of it waiting for data",
        "step 25  5 steps in 1.000 s  200.000 ms a step  0.000 ms of it waiting for data",
    ]


def test_a_users_text_cannot_steer_the_terminal(capsys):
    Screen().say("[red]name[/red] \x1b[2J\r\x9b")
    assert capsys.readouterr().out == "[red]name[/red] \\u001b[2J\\r\\u009b\n"
