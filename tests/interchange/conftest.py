import os
import random
import shutil

import pytest

from tests.launcher import train
from trainer.cli import main


@pytest.fixture
def mindspore_python():
    interpreter = os.environ.get("MINDSPORE_PYTHON")
    if not interpreter:
        pytest.skip("needs MINDSPORE_PYTHON to name a Python that has mindspore installed")
    return interpreter


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run `train` in this process and in `tmp_path`, and return all that it printed."""
    monkeypatch.chdir(tmp_path)

    def command(*words, status=0):
        actual = main.run([str(word) for word in words])
        printed = "".join(capsys.readouterr())
        assert actual == status, printed
        return printed

    return command


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A table, a key, a classifier `run` and an encrypted regressor `secret`."""
    home, rng = tmp_path_factory.mktemp("trained"), random.Random(0)
    lines = ["size,colour,kind,price"]
    for _ in range(200):
        size, colour = rng.gauss(50, 10), rng.choice(["red", "green", "blue", ""])
        kind = "big" if size > 55 else "ripe" if colour == "red" else "plain"
        lines.append(f"{size if rng.random() < 0.9 else ''},{colour},{kind},{size / 50:.4f}")
    (home / "fruit.csv").write_text("\n".join(lines) + "\n")
    (home / "key").write_text(rng.randbytes(32).hex())
    common = ["data.path=fruit.csv", "steps=30", "checkpoint.every=10", "sink.compile=false"]
    common += ["model.hidden=[16]", "optimizer.lr=0.02", "checkpoint.metadata.owner=orchard"]
    classifier = ["data.label=kind", "model.norm=batch", "model.dropout=0.2"]
    train(*common, *classifier, "run_dir=run", cwd=home)
    regressor = ["data.label=price", "model.norm=layer", "model.activation=gelu"]
    train(*common, *regressor, "run_dir=secret", "checkpoint.key_file=key", cwd=home)
    return home


@pytest.fixture
def home(trained, tmp_path):
    """A copy of `trained` that a test may damage."""
    return shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
