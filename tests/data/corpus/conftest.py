import pytest

from tests.models.text.conftest import command, home, pretrained
from trainer.data.corpus import packing, tokenizing
from trainer.data.formats.documents import reading

__all__ = ["command", "home", "pretrained"]


@pytest.fixture(autouse=True)
def token_folder(home, monkeypatch):
    """A cache of the test's own."""
    monkeypatch.setenv("TRAIN_CACHE", str(home / "cache"))
    return home / "cache" / "tokens"


@pytest.fixture
def small_pieces(monkeypatch):
    """Has a small file take the paths of a huge one."""
    monkeypatch.setattr(reading, "BLOCK_BYTES", 256)
    monkeypatch.setattr(tokenizing, "CHUNK_BYTES", 900)
    monkeypatch.setattr(packing, "BLOCK_DOCUMENTS", 4)


@pytest.fixture
def forks(monkeypatch):
    """Lists the chunks that are tokenized."""
    started, job = [], tokenizing._Job.__init__
    monkeypatch.setattr(tokenizing._Job, "__init__", lambda *a: started.append(1) or job(*a))
    return started
