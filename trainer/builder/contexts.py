"""What a built-in callback is made from, in a worker and in the supervisor."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from trainer.builder.plan import Plan
from trainer.console.screen import Screen
from trainer.distributed.group import Group
from trainer.engine.learner import Learner
from trainer.engine.sink import Sink
from trainer.engine.timeline import Timeline
from trainer.process.heartbeat import Heartbeat
from trainer.rundir.lock import held
from trainer.rundir.paths import RunDir


@dataclass(frozen=True)
class WorkerContext:
    """What a worker's callbacks are built from. They are built anew for every group."""

    plan: Plan
    learner: Learner
    sink: Sink
    group: Group
    timeline: Timeline
    heartbeat: Heartbeat
    post: Callable[..., None]
    """`post(topic, **fields)` sends plain JSON to every `Observer.on_note`."""
    emit: Callable[..., None]
    """`emit(event, **fields)` adds a row to `events.jsonl` if this rank leads."""
    stop_requested: Callable[[], bool]
    """This rank's own view: agree on it before acting."""
    result: Callable[[], tuple[Mapping[str, Tensor], int]]
    """The weights that the run would deliver now, and their step."""

    @property
    def run(self) -> RunDir:
        """The run directory, which only the leader's host is sure to see."""
        return held(RunDir(self.plan.spec.run_dir or "."))


@dataclass(frozen=True)
class SupervisorContext:
    """What the supervisor's observers are built from. They last for the whole launch."""

    plan: Plan
    run: RunDir
    screen: Screen
    emit: Callable[..., None]
    """`emit(event, **fields)` adds a row to `events.jsonl`, and prints its `message`."""
