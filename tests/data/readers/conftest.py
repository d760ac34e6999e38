from tests.models.text.conftest import command, home, no_hub, pretrained

__all__ = ["command", "home", "no_hub", "pretrained"]
