from tests.faults.conftest import folder, undisturbed

__all__ = ["folder", "undisturbed"]
