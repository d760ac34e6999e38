"""The callbacks that measure speed."""

from trainer.build.plan import Plan
from trainer.build.station import Desk, Station
from trainer.callbacks.observer import Observer
from trainer.engine.callback import Callback
from trainer.errors import Problems


def check(plan: Plan, problems: Problems) -> None:
    pass


def in_worker(station: Station) -> list[Callback]:
    return []


def in_supervisor(desk: Desk) -> list[Observer]:
    return []
