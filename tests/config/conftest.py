"""A project folder in which commands are composed, without starting a process."""

import shlex
from pathlib import Path

import pytest

from trainer.config.request import load_request
from trainer.errors import InputError
from trainer.rundir.paths import RunDir


class Project:
    def __init__(self, home):
        self.home = home
        self.write("t.csv", "x,y\n1,a\n2,b\n")

    def write(self, name, content):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def recipe(self, text, name="r"):
        """A recipe for the project's table, unless `text` names data itself."""
        data = "" if "data:" in text else "\ndata: {path: t.csv, label: y}\n"
        return self.write(f"recipes/{name}.yaml", text + data)

    def request(self, line, *words):
        return load_request([*shlex.split(line), *words], self.home)

    def spec(self, line="", *words):
        """The spec of a command on the project's table."""
        return self.request(f"data.path=t.csv data.label=y {line}", *words).spec

    def problems(self, line, *words):
        with pytest.raises(InputError) as caught:
            self.request(line, *words)
        found = {}
        for problem in caught.value.problems:
            found[problem.subject] = found.get(problem.subject, "") + problem.reason
        return found

    def start(self, line, *words, settle=None):
        """Save a run's config as a launch does."""
        request = self.request(line, *words).settle(settle or {})
        Path(request.spec.run_dir).mkdir(parents=True, exist_ok=True)
        request.save(RunDir(request.spec.run_dir))
        return request


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in ("WORLD_SIZE", "SLURM_NTASKS"):
        monkeypatch.delenv(name, raising=False)
    return Project(tmp_path / "project")
