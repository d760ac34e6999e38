import shutil

import pytest

from tests import launcher
from trainer.cli import main

RECIPE = "defaults: [base]\ndata: {path: parts/*.csv, label: y}\n"


@pytest.fixture(scope="session")
def _project(tmp_path_factory):
    home = tmp_path_factory.mktemp("project")
    for folder in ("parts", "recipes"):
        (home / folder).mkdir()
    for name, start in (("parts/a.csv", 0), ("parts/b.csv", 60), ("new.csv", 20)):
        rows = [
            f"{at % 17 - 8},{at / 7:.3f},{'ab'[at % 17 > 8]}\n" for at in range(start, start + 60)
        ]
        (home / name).write_text("".join(["u,v,y\n", *rows]))
    (home / "recipes/base.yaml").write_text("steps: 4\nmodel: {type: mlp, hidden: [4]}\n")
    (home / "recipes/mine.yaml").write_text(RECIPE)
    launcher.train("+experiment=mine", "run_dir=run", cwd=home)
    return home


@pytest.fixture
def home(_project, monkeypatch):
    """The current directory: `run`, trained by `+experiment=mine` on `parts/*.csv`; `new.csv`."""
    moved = _project.rename(_project.with_name("kept"))
    shutil.copytree(moved, _project)  # at the path that the run remembers
    monkeypatch.chdir(_project)
    yield _project
    shutil.rmtree(_project)
    moved.rename(_project)


@pytest.fixture
def command(home, capsys):
    """Runs a command in this process, and returns what it printed."""

    def run(words, status=0):
        returned, printed = main.run(words.split()), capsys.readouterr()
        assert returned == status, printed.err
        return printed.out + printed.err

    return run
