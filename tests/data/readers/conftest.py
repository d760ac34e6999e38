from tests.models.text.conftest import command, home, pretrained

__all__ = ["command", "home", "pretrained"]
