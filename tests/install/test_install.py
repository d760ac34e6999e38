"""The project as a user gets it: installed from a wheel or from git, and run somewhere else."""

import csv
import os
import resource
import shutil
import site
import subprocess
import sys
import venv

import pytest

from tests.support import DIGITS, ROOT, shared, summary


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        [*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def repository(folder):
    """A repository of the files that git would commit, as they are in the work tree."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    settings = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in ("init", "add .", "commit --no-gpg-sign --no-verify -m snapshot"):
        run("git", *settings, *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def train(request, tmp_path_factory):
    """The installed command. Its environment borrows this one's dependencies."""
    folder = tmp_path_factory.mktemp(request.param)
    source, home = repository(folder / "source"), folder / "venv"
    if request.param == "wheel":
        # By way of an sdist, which is what `build` does by default.
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source, cwd=folder)
        (target,) = folder.glob("*.whl")
    else:
        target = f"git+{source.as_uri()}"

    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    (packages,) = home.glob("lib/python*/site-packages")
    borrowed = [*site.getsitepackages(), *(path for path in sys.path if path.endswith("-packages"))]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")
    run(python, "-m", "pip", "install", *offline, target, cwd=folder)
    shutil.rmtree(source)

    imported = run(python, "-c", "import trainer; print(trainer.__file__)", cwd=folder)
    assert imported.startswith(str(packages))
    assert (packages / "trainer" / "recipes" / "data" / "CREDITS.md").is_file()
    return home / "bin" / "train"


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def train_and_predict(train, tmp_path, arguments, table, label):
    """Train in one place, and predict in another that has nothing but the run and the input."""
    first, second = tmp_path / "first", tmp_path / "second"
    second.mkdir()
    started = processor_seconds()
    run(train, *arguments, cwd=first)
    # Not the wall clock, which the other tests would have a say in.
    assert processor_seconds() - started < 20
    (run_dir,) = first.glob("runs/*/*")
    run_dir = run_dir.rename(second / "moved")
    shutil.rmtree(first)
    assert summary(run_dir)["metrics"]["valid/accuracy"] >= 0.97

    shutil.copy(table, second / "new.csv")
    run(train, "mode=predict", "run_dir=moved", "input=new.csv", "output=out.csv", cwd=second)
    truth, predicted = (
        csv.DictReader(path.read_text().splitlines()) for path in (table, second / "out.csv")
    )
    right = [row[label] == out["prediction"] for row, out in zip(truth, predicted, strict=True)]
    assert sum(right) / len(right) >= 0.97


def test_digits(train, tmp_path):
    (tmp_path / "first").mkdir()
    train_and_predict(train, tmp_path, ["+experiment=digits"], DIGITS, "label")


@pytest.mark.parametrize("train", ["wheel"], indirect=True)
def test_penguins(train, tmp_path):
    table = shared("data/penguins.csv")
    (tmp_path / "first").mkdir()
    shutil.copy(table, tmp_path / "first")
    arguments = ["data.path=penguins.csv", "data.label=species"]
    train_and_predict(train, tmp_path, arguments, table, "species")
