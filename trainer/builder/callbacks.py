"""Checking and building the built-in callbacks, for workers and for the supervisor."""

from trainer.builder import deciders, generation, monitors, recorders
from trainer.builder.contexts import SupervisorContext, WorkerContext
from trainer.builder.plan import Plan
from trainer.callbacks.history import History
from trainer.callbacks.observer import Observer
from trainer.callbacks.progress import LossMonitor, ProgressDisplay, TimeMonitor
from trainer.engine.callback import Callback
from trainer.errors import Problems


def build_observers(context: SupervisorContext) -> list[Observer]:
    """Build the callbacks that the supervisor runs, the user's first."""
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


def worker_callbacks(context: WorkerContext) -> list[Callback]:
    """Build the built-in callbacks that a worker runs, but for those of `Steering`."""
    kinds = (monitors, recorders, generation, deciders)
    return [made for kind in kinds for made in kind.in_worker(context)]


def check_callbacks(plan: Plan, problems: Problems) -> None:
    """Check the built-in callbacks against the built run."""
    for kind in (deciders, monitors, recorders, generation):
        kind.check(plan, problems)
