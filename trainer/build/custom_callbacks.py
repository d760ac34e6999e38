"""Callbacks that a `_target_` names."""

from trainer.callbacks.observer import Observer
from trainer.engine.callback import Callback
from trainer.errors import Problems
from trainer.plugins import Plugin
from trainer.spec.callbacks import CallbacksSpec


def custom_callbacks(spec: CallbacksSpec) -> list[Callback | Observer]:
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
