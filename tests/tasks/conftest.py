import pytest
import torch

from tests.tasks.making import write_table
from trainer.cli import main


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The current directory, with `train.csv` and `valid.csv`."""
    write_table(tmp_path / "train.csv")
    write_table(tmp_path / "valid.csv", rows=45, seed=1)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def command(capsys):
    """Runs a command that starts no worker in this process, and returns what it printed."""

    def run(*words, status=0):
        returned, printed = main.run([*map(str, words)]), capsys.readouterr()
        assert returned == status, printed.err
        return printed.out + printed.err

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)
