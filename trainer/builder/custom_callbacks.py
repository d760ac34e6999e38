"""The user's own code among the callbacks: classes, and plain functions."""

from collections.abc import Callable
from typing import Any

from trainer.callbacks.observer import Observer
from trainer.engine.callback import Callback
from trainer.errors import Problems
from trainer.plugins import Plugin, function_at
from trainer.schema.callbacks import CallbacksSpec


def custom_callbacks(spec: CallbacksSpec) -> list[Callback | Observer]:
    """Instantiate each `callbacks.NAME._target_`."""
    problems, made = Problems(), []
    for name, target in spec.custom.items():
        if target is not None:
            with problems.collect():
                callback = Plugin(f"callbacks.{name}", target).create_a(Callback, Observer)
                if isinstance(callback, Callback):
                    callback.name = name
                made.append(callback)
    problems.raise_if_any()
    return made


Functions = dict[tuple[str, str], Callable[..., Any]]


def named_functions(spec: CallbacksSpec) -> Functions:
    """Import the functions of `hooks` and `lr_function`, by their keys under `callbacks`."""
    problems, found = Problems(), {}
    for name, arguments in {"hooks": ("moment",), "lr_function": ("lr", "step")}.items():
        node = getattr(spec, name)
        for (key,), path in node.import_paths().items() if node else ():
            with problems.collect():
                found[name, key] = function_at(f"callbacks.{name}.{key}", path, *arguments)
    problems.raise_if_any()
    return found
