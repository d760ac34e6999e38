"""Callbacks that measure speed."""

from trainer.spec.base import Spec


class MonitorCallbacks(Spec):
    pass
