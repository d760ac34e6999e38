from tests.generation.conftest import chat_models, command, folders, home, no_hub, pretrained

__all__ = ["chat_models", "command", "folders", "home", "no_hub", "pretrained"]
