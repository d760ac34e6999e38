from tests.modes.conftest import _project, command, home

__all__ = ["_project", "command", "home"]
