"""Sweeps that run in the test's own process, and fork their points from it."""

import pytest

from trainer.cli import main


@pytest.fixture
def sweep(tmp_path, monkeypatch, capsys):
    """Runs `train -m` on the digits, checks its exit status, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)

    def sweep(*words, status=0):
        found = main.run(["-m", "+experiment=digits", "steps=4", *words])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return sweep
