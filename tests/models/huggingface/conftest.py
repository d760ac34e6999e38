from tests.models.text.conftest import command, graphs, home, pretrained

__all__ = ["command", "graphs", "home", "pretrained"]
