"""A declarative trainer. Importing it imports no torch: the public names load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer.api.fitting import fit
    from trainer.api.run import Run, load
    from trainer.errors import InputError, RunError
    from trainer.tasks.base import Task

__all__ = ["InputError", "Run", "RunError", "Task", "fit", "load"]
_HOMES = {
    "InputError": "errors",
    "Run": "api.run",
    "RunError": "errors",
    "Task": "tasks.base",
    "fit": "api.fitting",
    "load": "api.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
