from tests.interchange.conftest import command, home, mindspore_python, trained

__all__ = ["command", "home", "mindspore_python", "trained"]
