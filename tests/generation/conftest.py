"""A working directory with tiny models and their data."""

import pytest

from tests.generation import models
from tests.models.text.conftest import command, home, pretrained

__all__ = ["chat_models", "command", "folders", "home", "pretrained"]


@pytest.fixture(scope="session")
def chat_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat_models")
    models.save_models(folder)
    return folder


@pytest.fixture(autouse=True)
def folders(home, pretrained, chat_models):
    for model in (*pretrained.iterdir(), *chat_models.iterdir()):
        (home / model.name).symlink_to(model)
    models.write_chats(home)
