"""`mode=drill`: train briefly, clean and then under each kind of fault, and compare the results."""

import hashlib
import math
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, get_args

from trainer.builder.plan import Plan
from trainer.callbacks.observer import Observer
from trainer.checkpoint.result import result_path
from trainer.config.request import Request
from trainer.console.screen import Screen
from trainer.errors import EXIT_DONE, EXIT_SIGNAL_BASE, RunError, refuse
from trainer.launch.describe import opening_lines
from trainer.launch.preparation import prepare_run
from trainer.process.channel import LOOPBACK
from trainer.process.signals import Signals
from trainer.rundir.lock import held, holding
from trainer.rundir.logs import Row, read_rows
from trainer.rundir.paths import RunDir
from trainer.schema.fault_tolerance import FaultKind, InjectionSpec
from trainer.schema.run import RunSpec
from trainer.state import Lap
from trainer.supervisor import cluster
from trainer.supervisor.recorder import Recorder
from trainer.supervisor.supervisor import Outcome, Supervisor

_STEPS = 30
_SAVES = 3
_HANG_SECONDS = 1
_HANG_STEPS = 10
"""A hang is called after this many of the clean run's slowest steps, or `_HANG_SECONDS`."""
_ROW = "{:<9}  {:>4}  {:>10}  {:>12}  {:>10}  {:<13}  {}"
_TITLES = ("fault", "rank", "noticed in", "recovered in", "steps lost", "restored from", "weights")


class StoppedError(Exception):
    """A signal has ended the drill."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


@dataclass(frozen=True)
class Scenario:
    """One fault to inject, with the plan that injects it."""

    injection: InjectionSpec
    plan: Plan
    obstacle: str | None
    """Why this layout cannot be drilled on the fault."""


@dataclass(frozen=True)
class Trial:
    """The outcome of one short run."""

    failure: str | None
    """Why it did not finish."""
    result: str | None
    """A hash of the result's file, whose bytes are a function of the weights and their step."""
    steps: int
    slowest_step_seconds: float
    events: list[Row]

    def first(self, event: str, since: float = 0.0, **fields: Any) -> Row | None:
        wanted = {"event": event, **fields}.items()
        return next((r for r in self.events if r["time"] >= since and wanted <= r.items()), None)


class DrillVerdict(Enum):
    """How the weights after a fault compare with those of the clean run."""

    IDENTICAL = "identical"
    NOT_TRIED = "not tried"
    DIFFERENT = "DIFFERENT"
    NO_RESULT = "NO RESULT"
    UNPROVEN = "UNPROVEN"
    """Equal weights say nothing unless the fault struck, and the run saw it."""


@dataclass(frozen=True)
class Finding:
    """One row of the drill's table."""

    kind: str
    verdict: DrillVerdict
    remark: str | None = None
    measures: Sequence[str] = ("-",) * 5

    @property
    def failed(self) -> bool:
        return self.verdict not in (DrillVerdict.IDENTICAL, DrillVerdict.NOT_TRIED)

    def row(self) -> str:
        return _ROW.format(self.kind, *self.measures, self.verdict.value)


def drill(request: Request) -> int:
    if cluster.is_surplus_task():
        return EXIT_DONE
    screen = Screen()
    # The `auto` keys are settled for the full run, and only then is it cut short.
    preparation = prepare_run(request.settle({"checkpoint.mirror": None}))
    screen.say("\n".join(opening_lines(preparation)))
    for key in _left_out(request.spec, preparation.plan.spec):
        screen.say(f"note: The drill leaves out {key}.")
    try:
        with Signals() as signals, _scratch() as scratch:
            return _run_scenarios(shortened(preparation.plan), scratch, signals, screen)
    except StoppedError as stop:
        screen.say("The drill was stopped.")
        return EXIT_SIGNAL_BASE + stop.signal


def _run_scenarios(plan: Plan, scratch: Path, signals: Signals, screen: Screen) -> int:
    clean = _run_trial(plan, scratch, signals)
    if clean.failure:
        raise RunError(f"The run fails with no fault injected.\n{clean.failure}")
    if failed := clean.first("compile_failed"):
        screen.say(failed["message"])
        plan = _changed(plan, {"sink.compile": False})

    scenarios = _scenarios(plan, clean)
    screen.say(_heading(plan, clean, scenarios))
    found = []
    for scenario in scenarios:
        trial = None if scenario.obstacle else _run_trial(scenario.plan, scratch, signals)
        found.append(_judge(scenario, trial, clean))
        screen.say(found[-1].row())

    remarks = [f"{finding.kind}: {finding.remark}" for finding in found if finding.remark]
    screen.say("\n".join(["", *remarks]))
    if failures := [finding.kind for finding in found if finding.failed]:
        raise RunError(f"The drill failed for: {', '.join(failures)}.")
    tried = sum(not scenario.obstacle for scenario in scenarios)
    screen.say(
        f"{tried} of {len(scenarios)} faults were tried, and none changed a bit of the result."
    )
    return EXIT_DONE


@contextmanager
def _scratch() -> Iterator[Path]:
    """Make a temporary directory that is also `TMPDIR`, as killed workers cannot clean up."""
    variable, default = os.environ.get("TMPDIR"), tempfile.tempdir
    with tempfile.TemporaryDirectory(prefix="train-drill-") as scratch:
        os.environ["TMPDIR"] = tempfile.tempdir = scratch
        try:
            yield Path(scratch)
        finally:
            tempfile.tempdir = default
            if variable is None:
                del os.environ["TMPDIR"]
            else:
                os.environ["TMPDIR"] = variable


def _changed(plan: Plan, values: Mapping[str, Any]) -> Plan:
    """The plan with dotted keys set, which must be ones that its data and model do not rest on."""
    return plan.under(plan.spec.updated(values))


def shortened(plan: Plan) -> Plan:
    """The plan cut to a few steps on this host, with no faults of its own."""
    if plan.partition and plan.spec.parallel.nodes > 1 and plan.spec.device != "cpu":
        raise refuse(
            "parallel.nodes",
            "The drill runs all ranks on this host, which has no GPUs for those of the others. "
            "Drill a layout that fits one host, or set device=cpu.",
        )
    start = plan.timeline.origin_step
    steps = min(_STEPS, plan.timeline.last_step - start)
    values: dict[str, Any] = {
        "epochs": None,
        "steps": start + steps,
        "time_limit": None,
        "parallel.nodes": 1,
        "fault_tolerance.inject": [],
    }
    if plan.partition:
        values["parallel.workers"] = plan.ranks
    if every := plan.spec.checkpoint.every:
        own = every.steps(plan.timeline.steps_per_epoch) or steps
        values["checkpoint.every"] = min(own, max(steps // _SAVES, 1))
    return _changed(plan, values)


def _left_out(asked: RunSpec, placed: RunSpec) -> list[str]:
    """What the full run has and the drill does not."""
    parts = {
        "checkpoint.mirror": asked.checkpoint.mirror,
        "fault_tolerance.inject": asked.fault_tolerance.inject,
        "the other hosts": placed.parallel.nodes > 1,
    }
    return [name for name, present in parts.items() if present]


def _scenarios(plan: Plan, clean: Trial) -> list[Scenario]:
    # By the clean run's length, since it may have stopped early.
    step = (plan.timeline.origin_step + clean.steps + 1) // 2
    found = []
    for kind in get_args(FaultKind):
        # Rank 0 has the most to lose, as it writes the checkpoints.
        rank = 0 if kind in ("kill", "disk_full") else plan.ranks - 1
        injection = InjectionSpec(kind=kind, step=step, rank=rank)
        values: dict[str, Any] = {"fault_tolerance.inject": [injection.model_dump()]}
        if kind == "hang":
            seconds = max(_HANG_SECONDS, math.ceil(_HANG_STEPS * clean.slowest_step_seconds))
            own = plan.spec.fault_tolerance.hang_timeout.amount
            values["fault_tolerance.hang_timeout"] = f"{min(seconds, own):f}s"
        found.append(Scenario(injection, _changed(plan, values), _obstacle(kind, plan)))
    return found


def _obstacle(kind: FaultKind, plan: Plan) -> str | None:
    spec, replicated = plan.spec.fault_tolerance, plan.ranks > 1
    if kind == "corrupt" and not replicated:
        return "One worker cannot detect it, having no replica to compare with."
    if kind == "corrupt" and not spec.repair:
        return "The run cannot detect it, because fault_tolerance.repair is off."
    if kind == "nonfinite" and not spec.rollback:
        effect = "costs its batch" if spec.skip_bad_batches else "ends the run"
        return f"It {effect}, because fault_tolerance.rollback is off."
    repaired = kind == "memory" and spec.repair and replicated
    loses_worker = kind in ("kill", "hang", "exception", "memory") and not repaired
    shrinks = replicated and (spec.shrink or plan.spec.parallel.reproducible)
    if loses_worker and not spec.replace_workers and not shrinks:
        return "It ends the run, because fault_tolerance.replace_workers is off."
    return None


def _run_trial(plan: Plan, scratch: Path, signals: Signals) -> Trial:
    """Train in a temporary directory. A signal raises `StoppedError`, with no final save."""
    with tempfile.TemporaryDirectory(dir=scratch) as directory:
        run, stopwatch = RunDir(Path(directory)), _Stopwatch()
        plan = plan.under(plan.spec.model_copy(update={"run_dir": directory}))
        with holding(run), closing(Recorder(held(run), _Silence())) as recorder:
            recorder.observers = [stopwatch]
            outcome = _supervise(plan, recorder, signals)
        return Trial(
            failure=None if outcome.status == "finished" else outcome.reason or outcome.status,
            result=_digest(path) if (path := result_path(run)) else None,
            steps=recorder.step,
            slowest_step_seconds=stopwatch.slowest,
            events=list(read_rows(run.events)),
        )


def _supervise(plan: Plan, recorder: Recorder, signals: Signals) -> Outcome:
    with closing(Supervisor(plan, recorder, signals, LOOPBACK, time.monotonic())) as supervisor:
        supervisor.start()
        while True:
            outcome = supervisor.turn()
            if signals.received:
                raise StoppedError(signals.received)
            if outcome:
                return outcome


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _Silence(Screen):
    def say(self, text: str) -> None:
        pass


class _Stopwatch(Observer):
    slowest = 0.0

    def on_lap(self, lap: Lap) -> None:
        self.slowest = max(self.slowest, lap.seconds / lap.steps)


def _heading(plan: Plan, clean: Trial, scenarios: Sequence[Scenario]) -> str:
    every = plan.spec.checkpoint.every
    saves = f", saving every {every}" if every else ""
    return (
        f"drill      {clean.steps - plan.timeline.origin_step} steps{saves}; clean, then with each "
        f"fault at step {scenarios[0].injection.step}\n\n{_ROW.format(*_TITLES)}"
    )


def _judge(scenario: Scenario, trial: Trial | None, clean: Trial) -> Finding:
    kind = scenario.injection.kind
    if trial is None:
        return Finding(kind, DrillVerdict.NOT_TRIED, scenario.obstacle)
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
        str(scenario.injection.rank),
        f"{fault['time'] - injected['time']:.2f} s",
        f"{recovered['seconds']:.2f} s",
        str(recovered["steps_lost"]),
        recovered.get("source", "-"),
    )
    if same:
        return Finding(kind, DrillVerdict.IDENTICAL, _caveat(scenario, fault), measures)
    inexact = trial.first("inexact")
    return Finding(kind, DrillVerdict.DIFFERENT, inexact["message"] if inexact else None, measures)


def _caveat(scenario: Scenario, fault: Row) -> str | None:
    spec = scenario.plan.spec.fault_tolerance
    if fault["kind"] == "hang":
        return f"It is noticed after fault_tolerance.hang_timeout, here {spec.hang_timeout}."
    if fault["kind"] == "corrupt" and fault["rank"] is None:
        return "Two workers see that they differ, but it takes three to name the rank."
    return None
