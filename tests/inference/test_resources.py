"""What `mode=predict` and `mode=eval` take of the machine, and what they show meanwhile."""

import os
import random
from pathlib import Path

import pytest
import torch

from trainer.console import progress_bar
from trainer.data import cache
from trainer.inference import run
from trainer.tasks.classification import Classification

PREDICT = "mode=predict run_dir=run input=long.csv"
ROWS = 5000


@pytest.fixture(autouse=True)
def _long_table(home):
    draw = random.Random(0)
    rows = [f"r{at},{draw.randint(-8, 8)},{draw.uniform(0, 17):.3f}\n" for at in range(ROWS)]
    Path("long.csv").write_text("".join(["ref,u,v\n", *rows]))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def predictions(command):
    command(f"{PREDICT} output=out.csv")
    return Path("out.csv").read_text()


def test_blocks_change_no_prediction_and_a_large_table_is_not_cached(command, monkeypatch, home):
    monkeypatch.setattr(run, "_BLOCK_ROWS", ROWS)
    whole = predictions(command)
    assert [line.split(",")[0] for line in whole.splitlines()[1:]] == [f"r{n}" for n in range(ROWS)]
    monkeypatch.setenv("TRAIN_CACHE", str(home / "cache"))
    monkeypatch.setattr(cache, "IN_MEMORY_BYTES", 0)
    for rows in (1, 700):
        monkeypatch.setattr(run, "_BLOCK_ROWS", rows)
        assert predictions(command) == whole
    assert not list(home.glob("cache/**/*.bin"))


def test_a_late_row_that_is_not_finite_leaves_the_earlier_file(command, monkeypatch):
    earlier, decode, blocks = predictions(command), Classification.decode, []

    def spoil_the_second_block(task, outputs):
        blocks.append(outputs)
        if len(blocks) == 2:
            outputs[4] = torch.nan
        return decode(task, outputs)

    monkeypatch.setattr(Classification, "decode", spoil_the_second_block)
    printed = command(f"{PREDICT} output=out.csv", status=1)
    assert f"data row {len(blocks[0]) + 5:,}" in printed
    assert Path("out.csv").read_text() == earlier


def test_progress_goes_to_a_log_unless_it_is_quiet(command, monkeypatch):
    earlier = predictions(command)
    monkeypatch.setattr(progress_bar, "_SECONDS_BETWEEN_ROW_LINES", 0)
    printed = command(PREDICT)
    assert printed.startswith(earlier)
    assert "row 512/5,000\n" in printed and "row 5,000/5,000" in printed
    assert "row 60/60" in command("mode=eval run_dir=run input=new.csv")
    assert "row 512" not in command(f"{PREDICT} logging.level=warning")


@pytest.mark.parametrize("words", [PREDICT, "mode=eval run_dir=run"])
def test_threads_are_the_commands_or_else_the_runs(command, words):
    for more, threads in (("threads=3", 3), ("", 1)):
        command(f"{words} {more}")
        assert torch.get_num_threads() == threads


def test_a_run_from_a_larger_machine_takes_only_the_cores_there_are(command):
    config = Path("run/config.yaml")
    assert "\nthreads: 1\n" in config.read_text()
    config.write_text(config.read_text().replace("\nthreads: 1\n", "\nthreads: 1000\n"))
    command(PREDICT)
    assert torch.get_num_threads() <= len(os.sched_getaffinity(0))
