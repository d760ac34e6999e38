"""`callbacks`: a mapping by name. `null` turns one off, and `{}` turns it on as it is."""

from pydantic import Field

from trainer.spec.callbacks.console import ConsoleCallbacks
from trainer.spec.callbacks.deciders import DeciderCallbacks
from trainer.spec.callbacks.monitors import MonitorCallbacks
from trainer.spec.callbacks.recorders import RecorderCallbacks
from trainer.spec.custom import TargetSpec


class CallbacksSpec(RecorderCallbacks, MonitorCallbacks, DeciderCallbacks, ConsoleCallbacks):
    """What watches the run, and what may end it."""

    custom: dict[str, TargetSpec | None] = Field(default_factory=dict)
    """Third-party callbacks by name. `callbacks.NAME._target_=PATH` adds one."""
