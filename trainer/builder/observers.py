"""The callbacks that run in the supervisor."""

from trainer.builder import monitors, recorders
from trainer.builder.contexts import SupervisorContext
from trainer.callbacks.history import History
from trainer.callbacks.observer import Observer
from trainer.callbacks.progress import LossMonitor, ProgressDisplay, TimeMonitor


def build_observers(context: SupervisorContext) -> list[Observer]:
    plan, run, screen = context.plan, context.run, context.screen
    wanted = plan.spec.callbacks
    observers = [custom for custom in plan.custom_callbacks if isinstance(custom, Observer)]
    if wanted.loss_monitor:
        observers.append(LossMonitor(screen))
    if wanted.time_monitor:
        observers.append(TimeMonitor(wanted.time_monitor, screen, plan.timeline.steps_per_epoch))
    if wanted.history:
        observers.append(History(run))
    if wanted.progress and plan.spec.logging.level != "warning":
        observers.append(ProgressDisplay(wanted.progress, screen, plan.objective.metric))
    return [*observers, *monitors.in_supervisor(context), *recorders.in_supervisor(context)]
