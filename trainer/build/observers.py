"""The callbacks that run in the supervisor."""

from trainer.build import monitors, recorders
from trainer.build.station import Desk
from trainer.callbacks.history import History
from trainer.callbacks.monitors import LossMonitor, TimeMonitor
from trainer.callbacks.observer import Observer
from trainer.callbacks.progress import Progress


def build_observers(desk: Desk) -> list[Observer]:
    plan, run, screen = desk.plan, desk.run, desk.screen
    wanted = plan.spec.callbacks
    observers = [custom for custom in plan.custom_callbacks if isinstance(custom, Observer)]
    if wanted.loss_monitor:
        observers.append(LossMonitor(screen))
    if wanted.time_monitor:
        observers.append(TimeMonitor(wanted.time_monitor, screen, plan.timeline.steps_per_epoch))
    if wanted.history:
        observers.append(History(run))
    if wanted.progress and plan.spec.logging.level != "warning":
        observers.append(Progress(wanted.progress, screen))
    return [*observers, *monitors.in_supervisor(desk), *recorders.in_supervisor(desk)]
