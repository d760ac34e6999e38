"""Callbacks that record a run for other tools."""

from trainer.spec.base import Spec


class RecorderCallbacks(Spec):
    pass
