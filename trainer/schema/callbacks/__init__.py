"""`callbacks`: a mapping by name. `null` turns one off, and `{}` turns it on as it is."""

from pydantic import Field

from trainer.schema.callbacks.console import ConsoleCallbacks
from trainer.schema.callbacks.deciders import DeciderCallbacks
from trainer.schema.callbacks.monitors import MonitorCallbacks
from trainer.schema.callbacks.recorders import RecorderCallbacks
from trainer.schema.custom import TargetSpec


class CallbacksSpec(RecorderCallbacks, MonitorCallbacks, DeciderCallbacks, ConsoleCallbacks):
    """What watches the run, and what may end it."""

    custom: dict[str, TargetSpec | None] = Field(default_factory=dict)
    """Third-party callbacks by name. `callbacks.NAME._target_=PATH` adds one."""
