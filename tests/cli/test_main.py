"""The command itself: its output, its exit status and what it imports."""

import os
import signal
from typing import get_args

import pytest

from tests.launcher import TRAIN, Command, train
from trainer.cli import main
from trainer.errors import RunError, refuse
from trainer.modes.dispatch import MODES, Mode
from trainer.schema.run import Mode as ModeName


@pytest.fixture
def run(project, monkeypatch, capsys):
    monkeypatch.chdir(project.home)

    def run(*words):
        status = main.run(words)
        return status, *capsys.readouterr()

    return run


def failing_mode(monkeypatch, error):
    def mode(request):
        raise error

    monkeypatch.setattr(Mode, "load", lambda self: mode)


def test_help_lists_recipes_groups_and_modes(project, run):
    project.recipe("# @package _global_\n# My own table\n", name="mine")
    status, out, _ = run()
    assert (status, out) == run("--help")[:2]
    assert status == 0
    for expected in ("My own table", "Handwritten digits", "adagrad, adam, adamw", *MODES):
        assert expected in out


def test_version(run):
    assert run("--version")[1].startswith("train 0.")


def test_the_form_of_an_error(run):
    assert run("+experiment=digits", "optimizer.weight_decy=1", "seed=\x1b[2J") == (
        2,
        "",
        "error: 2 problems in the config; nothing was started\n\n"
        "  seed=\\u001b[2J (command line)\n"
        "    Expected a whole number (at least 0).\n\n"
        "  optimizer.weight_decy (command line)\n"
        "    adamw has no such key. Did you mean optimizer.weight_decay?\n",
    )


def test_a_modes_problem_gets_its_value_and_origin(project, run, monkeypatch):
    project.recipe("optimizer: {type: sgd, momentum: 0.9}")
    failing_mode(monkeypatch, refuse("data.label", "No such column."))
    status, _, err = run("+experiment=r", "optimizer=adam")
    assert status == 2
    assert "  data.label=y (recipes/r.yaml)\n    No such column." in err
    assert "optimizer=adam drops optimizer.momentum" in err


def test_a_failed_run_exits_1(run, monkeypatch):
    failing_mode(monkeypatch, RunError("The disk is full."))
    assert run("+experiment=digits") == (1, "", "error: The disk is full.\n")


def test_each_mode_has_its_function():
    assert set(MODES) == set(get_args(ModeName))
    for mode in MODES.values():
        assert mode.load().__name__ == mode.function


def test_a_schema_error_imports_nothing_heavy(project):
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = train("+experiment=digits", "lr=1", cwd=project.home, status=2, env=env)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "numpy", "pyarrow"}


def test_a_closed_pipe_gives_no_traceback(project):
    reader, writer = os.pipe()
    os.close(reader)
    errors = project.home / "errors"
    with errors.open("w") as file:
        streams = {"stdout": writer, "stderr": file.fileno()}
        with Command(cwd=project.home, program=TRAIN, **streams) as command:
            os.close(writer)
            assert (command.wait(), errors.read_text()) == (128 + signal.SIGPIPE, "")


def test_ctrl_c_before_training(project):
    recipe = project.home / "slow.yaml"
    os.mkfifo(recipe)
    with Command(
        "+experiment=slow.yaml",
        cwd=project.home,
        program=TRAIN,
        # A shell has its background jobs ignore SIGINT.
        prepare=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        with recipe.open("w"):  # Returns once the command is reading its recipe.
            command.send_signal(signal.SIGINT)
        # Closed first: Python sees a signal that came just before a read only when that returns.
        assert (command.wait(30), command.output) == (130, "")
