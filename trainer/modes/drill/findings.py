"""What each trial showed, and the table of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from trainer.builder.plan import Plan
from trainer.modes.drill.script import Scene
from trainer.modes.drill.trial import Trial
from trainer.rundir.logs import Row

_ROW = "{:<9}  {:>4}  {:>10}  {:>12}  {:>10}  {:<13}  {}"
_TITLES = ("fault", "rank", "noticed in", "recovered in", "steps lost", "restored from", "weights")


class DrillVerdict(Enum):
    IDENTICAL = "identical"
    NOT_TRIED = "not tried"
    DIFFERENT = "DIFFERENT"
    NO_RESULT = "NO RESULT"
    UNPROVEN = "UNPROVEN"
    """Equal weights say nothing unless the fault struck, and the run saw it."""


@dataclass(frozen=True)
class Finding:
    kind: str
    verdict: DrillVerdict
    remark: str | None = None
    measures: Sequence[str] = ("-",) * 5

    @property
    def failed(self) -> bool:
        return self.verdict not in (DrillVerdict.IDENTICAL, DrillVerdict.NOT_TRIED)

    def row(self) -> str:
        return _ROW.format(self.kind, *self.measures, self.verdict.value)


def heading(plan: Plan, clean: Trial, scenes: Sequence[Scene]) -> str:
    every = plan.spec.checkpoint.every
    saves = f", saving every {every}" if every else ""
    return (
        f"drill      {clean.steps} steps{saves}; clean, then with each fault at step "
        f"{scenes[0].injection.step}\n\n{_ROW.format(*_TITLES)}"
    )


def judge(scene: Scene, trial: Trial | None, clean: Trial) -> Finding:
    kind = scene.injection.kind
    if trial is None:
        return Finding(kind, DrillVerdict.NOT_TRIED, scene.obstacle)
    if trial.failure:
        return Finding(kind, DrillVerdict.NO_RESULT, trial.failure)
    injected = trial.first("injected")
    fault = injected and trial.first("fault", injected["time"], kind=kind)
    recovered = fault and trial.first("recovered", fault["time"])
    same = trial.result == clean.result
    if not (injected and fault and recovered):
        missing = "recovery from it" if fault else "sign of it" if injected else "injection"
        verdict = DrillVerdict.UNPROVEN if same else DrillVerdict.DIFFERENT
        return Finding(kind, verdict, f"The run's log has no {missing}.")
    measures = (
        str(scene.injection.rank),
        f"{fault['time'] - injected['time']:.2f} s",
        f"{recovered['seconds']:.2f} s",
        str(recovered["steps_lost"]),
        recovered.get("source", "-"),
    )
    if same:
        return Finding(kind, DrillVerdict.IDENTICAL, _caveat(scene, fault), measures)
    inexact = trial.first("inexact")
    return Finding(kind, DrillVerdict.DIFFERENT, inexact["message"] if inexact else None, measures)


def _caveat(scene: Scene, fault: Row) -> str | None:
    spec = scene.plan.spec.fault_tolerance
    if fault["kind"] == "hang":
        return f"It is noticed after fault_tolerance.hang_timeout, here {spec.hang_timeout}."
    if fault["kind"] == "corrupt" and fault["rank"] is None:
        return "Two workers see that they differ, but it takes three to name the rank."
    return None
