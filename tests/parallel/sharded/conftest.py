from tests.resilience.conftest import folder, undisturbed

__all__ = ["folder", "undisturbed"]
