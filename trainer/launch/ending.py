"""A run's last words: `summary.json`, and what to type next."""

import os
import shlex
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trainer.builder.plan import Plan
from trainer.launch.comparison import comparison
from trainer.report.baseline import baseline_scores, legend, verdict
from trainer.rundir.paths import RunDir
from trainer.schema.custom import TargetSpec
from trainer.schema.redaction import redacted
from trainer.schema.run import RunSpec
from trainer.supervisor.recorder import Recorder
from trainer.supervisor.supervisor import Outcome
from trainer.wording import format_metrics, format_score

Summary = dict[str, Any]


def summarize(
    plan: Plan, outcome: Outcome, recorder: Recorder, stored: dict[str, Any] | None
) -> Summary:
    """`stored` is the progress of the newest checkpoint, for when no worker had a last word."""
    report = outcome.report or {}
    progress = report.get("progress") or stored or {}
    metrics, dataset = report.get("metrics", progress.get("metrics", {})), plan.dataset
    # A run with a key keeps the text of its data out of its plain files.
    classes = None if plan.spec.checkpoint.key_file else dataset.preprocessing.classes
    return {
        "status": outcome.status,
        "reason": redacted(outcome.reason),
        "steps": max(progress.get("step", 0), 0 if report else recorder.step),
        "saved_step": stored and stored["step"],
        "result_step": report.get("result_step"),
        "metrics": metrics,
        **comparison(plan.task, classes, {"valid": dataset.valid, "test": dataset.test}, metrics),
        "also_in_training": {key.removeprefix("data."): n for key, n in dataset.seen.items()},
        **recorder.speed(),
        "faults": recorder.faults,
        "skipped_steps": progress.get("skipped", []),
        "exact": not progress.get("inexact"),
        "inexact_reasons": progress.get("inexact", []),
        "version": version("train"),
        **{k: v for observer in recorder.observers for k, v in observer.additions().items()},
    }


def closing_lines(summary: Summary, spec: RunSpec, run: RunDir) -> list[str]:
    steps, reason, saved = summary["steps"], summary["reason"], summary["saved_step"]
    where = shlex.quote(f"run_dir={as_typed(run.path)}")
    nodes = (spec.data, spec.model, spec.task, getattr(spec.task, "loss", None), spec.optimizer)
    nodes += (*getattr(spec.task, "metrics", ()), *spec.callbacks.custom.values())
    if spec.callbacks.functions or any(isinstance(node, TargetSpec) for node in nodes):
        where += " trust_code=true"
    speaks = spec.task.type == "language_model"
    source = "prompt=TEXT" if speaks else "input=FILE output=predictions.csv"
    commands = {"predict": f"train mode=predict {where} {source}"}
    if summary["status"] == "finished":
        headline = f"Finished after {steps:,} steps" + (f": {reason}." if reason else ".")
        if summary["result_step"] != steps:
            headline += f" The result is the best weights, of step {summary['result_step']:,}."
        longer = (
            f"epochs={2 * spec.epochs}" if spec.epochs else f"steps={2 * (spec.steps or steps)}"
        )
        commands["resume"] = f"train {where} {longer}"
    else:
        headline = f"Stopped by {reason}" if summary["status"] == "stopped" else "Failed"
        kept = f"The newest checkpoint is of step {saved:,}" if saved else "Nothing is saved yet"
        headline += f" after {steps:,} steps. {kept}."
        commands = (commands if saved else {}) | {"resume": f"train {where}"}
    if run.report.is_file():
        commands = {"report": as_typed(run.report)} | commands
    return [
        headline,
        *_score_lines(summary),
        *filter(None, [*legend(summary), verdict(summary)]),
        *(f"Not exact: {reason}." for reason in summary["inexact_reasons"]),
        *(f"{name:<10} {command}" for name, command in commands.items()),
    ]


def _score_lines(summary: Summary) -> list[str]:
    shown = {name: format_metrics({name: value}) for name, value in summary["metrics"].items()}
    width, trivial = max(map(len, shown.values()), default=0), baseline_scores(summary)
    return [
        f"{text:<{width}}   baseline {format_score(trivial[name])}" if name in trivial else text
        for name, text in shown.items()
        if text
    ]


def as_typed(path: Path) -> str:
    inside = path.is_relative_to(Path.cwd())
    relative = os.path.relpath(path)
    return relative if inside and not relative.startswith("~") else str(path)
