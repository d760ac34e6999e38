from tests.generation.conftest import chat_models, command, folders, home, pretrained

__all__ = ["chat_models", "command", "folders", "home", "pretrained"]
