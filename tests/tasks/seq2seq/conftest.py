import pytest

from tests.models.text.conftest import command, graphs
from tests.tasks.seq2seq import tiny

__all__ = ["command", "graphs"]


@pytest.fixture(scope="session")
def encoder_decoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder_decoders")
    tiny.save(folder / "t5")
    tiny.save(folder / "flan", separate_head=True)
    tiny.save(folder / "bart", "bart")
    return folder


@pytest.fixture
def home(tmp_path, monkeypatch, encoder_decoders):
    """The working directory, with `fr.jsonl` and the models `t5`, `flan` and `bart`."""
    for model in encoder_decoders.iterdir():
        (tmp_path / model.name).symlink_to(model)
    tiny.write(tmp_path / "fr.jsonl", tiny.sentences())
    monkeypatch.chdir(tmp_path)
    return tmp_path
