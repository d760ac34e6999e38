from tests.interchange.conftest import command, home, trained

__all__ = ["command", "home", "trained"]
