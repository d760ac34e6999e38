from tests.models.text.conftest import command, graphs, home, no_hub, pretrained

__all__ = ["command", "graphs", "home", "no_hub", "pretrained"]
