"""The callbacks that run in the supervisor."""

from trainer.build.plan import Plan
from trainer.callbacks.history import History
from trainer.callbacks.monitors import LossMonitor, TimeMonitor
from trainer.callbacks.observer import Observer
from trainer.callbacks.progress import Progress
from trainer.callbacks.screen import Screen
from trainer.rundir.paths import RunDir


def build_observers(plan: Plan, run: RunDir, screen: Screen) -> list[Observer]:
    wanted = plan.spec.callbacks
    observers = [custom for custom in plan.custom_callbacks if isinstance(custom, Observer)]
    if wanted.loss_monitor:
        observers.append(LossMonitor(screen))
    if wanted.time_monitor:
        observers.append(TimeMonitor(wanted.time_monitor, screen, plan.timeline.steps_per_epoch))
    if wanted.history:
        observers.append(History(run))
    if wanted.progress:
        observers.append(Progress(wanted.progress, screen))
    return observers
