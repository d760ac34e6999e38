"""The top of a run's page: how it ended, and its numbers."""

from collections.abc import Iterator

from trainer.report.baseline import baseline_scores, legend, verdict
from trainer.report.markup import Html, explained, join, note, tag
from trainer.report.page import banner, header, tiles
from trainer.report.run_files import RunFiles
from trainer.report.timing import seconds_by_phase
from trainer.report.values import (
    abridged,
    as_list,
    as_mapping,
    as_number,
    duration,
    number,
    share,
    shortened,
)
from trainer.wording import counted

_RESUMING = "Give its directory as run_dir to resume it."
_TASKS = {"language_model": "language model", "from_model": "the model's own loss"}
_UNENDED = {
    "running": "The run has not ended.",
    "unfinished": "The run has no summary, and has written nothing lately: it was probably killed. "
    + _RESUMING,
}


def overview(files: RunFiles) -> Html:
    status, reason = files.status, str(files.summary.get("reason") or "")
    parts = [header(files.name, status, _description(files))]
    if status == "failed":
        parts.append(banner("bad", explained(reason or "The run failed.", unfolded=True)))
    elif status == "stopped":
        parts.append(banner("calm", f"Stopped by {reason or 'request'}. {_RESUMING}"))
    elif status in _UNENDED:
        parts.append(banner("calm", _UNENDED[status]))
    inexact = as_list(files.summary.get("inexact_reasons"))
    parts += [banner("warn", f"Not exact: {why}.") for why in inexact[:10]]
    if shortfall := verdict(files.summary):
        parts.append(banner("warn", shortfall))

    goal = files.objective_metric
    names = sorted(files.metrics, key=lambda name: (name.endswith("/loss"), name != goal))
    age = "" if status == "finished" else "latest "
    scores = [(age + name, number(files.metrics[name])) for name in names[:24]]
    trivial = baseline_scores(files.summary).items()
    parts.append(
        tiles(scores, {age + name: f"baseline {number(value)}" for name, value in trivial})
    )
    facts = (tag("div", tag("dt", name), tag("dd", value)) for name, value in _facts(files))
    parts.append(tag("dl.facts", *facts))
    remarks = [f"It ended early: {reason}."] if status == "finished" and reason else []
    if as_number(step := files.summary.get("result_step")) not in (None, files.steps):
        remarks.append(f"The result is the best weights, of step {number(step)}.")
    if (stated := files.goal) and stated.metric in files.metrics:
        better = "higher" if stated.higher_is_better else "lower"
        remarks.append(f"The objective is {shortened(stated.metric, 200)}: {better} is better.")
    return join([*parts, note(" ".join([*remarks, *legend(files.summary)]))])


def _description(files: RunFiles) -> list[str]:
    task = str(files.setting("task.type") or "")
    users_task = files.setting("task._target_")
    parts = [shortened(str(users_task), 60) if users_task else _TASKS.get(task, task)]
    by_folders = files.setting("data.type") == "images" and not files.setting("data.label")
    if (column := files.label.get("column")) and not by_folders:
        word = ", with the label" if users_task or task == "from_model" else " of"
        parts[0] += f"{word} “{shortened(str(column), 60)}”"
    named = (files.setting(f"model.{key}") for key in ("_target_", "name", "type"))
    if model := next(filter(None, named), None):
        parts.append(shortened(str(model), 60))
    if (precision := files.setting("precision.type")) in ("bf16", "fp16"):
        parts.append(precision)
    if examples := as_number(files.preprocessing.get("examples")):
        parts.append(counted(int(examples), "training example"))
    if folds := as_number(files.preprocessing.get("folds")):
        parts.append(f"the mean of {folds:,.0f} folds")
    if classes := len(files.classes):
        parts.append(f"{classes:,} classes")
    workers, nodes = (as_number(files.setting(f"parallel.{key}")) for key in ("workers", "nodes"))
    if workers:
        device = str(files.setting("device")).upper()
        parts.append(f"{counted(int(workers * (nodes or 1)), 'worker')} on {device}")
    return parts


def _facts(files: RunFiles) -> Iterator[tuple[str, str]]:
    summary, names = files.summary, [event["event"] for event in files.events]
    yield "Steps", number(files.steps)
    if (epochs := files.series.get("epoch")) and epochs.values:
        yield "Epochs", number(epochs.values[-1])
    if seconds := sum(seconds_by_phase(files).values()):
        yield "Time", duration(seconds)
    if speed := as_number(summary.get("steps_per_second")):
        yield "Steps a second", number(speed, 3)
    if (goodput := as_number(summary.get("goodput"))) is not None:
        yield "Goodput", share(goodput)
    yield "Faults", number(names.count("fault") or summary.get("faults", 0))
    yield "Saves", number(names.count("checkpoint_saved"))
    if skipped := as_list(summary.get("skipped_steps")):
        yield "Skipped steps", number(len(skipped))
    if isinstance(exact := summary.get("exact"), bool):
        yield "Exact", "yes" if exact else "no"
    flops = as_mapping(summary.get("flops"))
    for key, name in (("model_flops", "Model FLOPs"), ("hardware_flops", "Hardware FLOPs")):
        if count := as_number(flops.get(key)):
            yield name, f"{abridged(count)}/step"
    for key in ("mfu", "hfu"):
        if (fraction := as_number(flops.get(key))) is not None:
            yield key.upper(), share(fraction)
